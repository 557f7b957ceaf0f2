"""A scripted server on a machine that drifts, and a scripted queue. Both run as programs too."""

import argparse
import math
import random
import threading
import time

from scripted_server import ScriptedServer, steady


def drifting(first_s=0.05, gap_s=0.01, slowness=1.0, drift=0.3, period_s=60.0):
    """A script whose times all swing by `drift` either way. It goes by the clock, so that all servers share it."""

    def script(call):
        factor = slowness * (1 + drift * math.sin(2 * math.pi * time.time() / period_s))
        steady(first_s * factor, gap_s * factor)(call)

    return script


def queue(service_s):
    """A script that serves one request at a time, first come first served. The first token comes as a turn begins."""
    lock, free_at = threading.Lock(), [0.0]

    def script(call):
        with lock:
            begins = max(free_at[0], call.started)
            free_at[0] = begins + service_s
        steady(begins - call.started, service_s / call.body["max_tokens"])(call)

    return script


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--port", type=int, required=True)
    parser.add_argument("--first_s", type=float, default=0.05)
    parser.add_argument("--gap_s", type=float, default=0.01)
    parser.add_argument("--slowness", type=float, default=1.0)
    parser.add_argument("--drift", type=float, default=0.3)
    parser.add_argument("--launch_sd", type=float, default=0.03)
    options = parser.parse_args()
    of_this_launch = options.slowness * random.lognormvariate(0, options.launch_sd)
    script = drifting(options.first_s, options.gap_s, of_this_launch, options.drift)
    ScriptedServer(script, options.port).serve_forever()
