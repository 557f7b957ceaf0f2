"""The entry point of the vLLM fork's image: HTTP answers first, and the ready line comes after a warm-up.

STANDIN_HOLD names a file; the warm-up lasts while it exists. STANDIN_FAULT=crash ends the server as it loads.
"""

import json
import os
import sys
import threading
import time
from pathlib import Path

import fake_vllm
from toy_chat import chat_script

snapshot = Path(sys.argv[1])


class ForkServer(fake_vllm.FakeVllm):
    def __init__(self, options):
        super().__init__(options)
        self.chat = chat_script(snapshot, options.served_model_name, "reasoning", tokens_per_event=2)
        print("INFO GPU KV cache size: 4,707,515 tokens")
        threading.Thread(target=warm_up, daemon=True).start()


def warm_up():
    while Path(os.environ.get("STANDIN_HOLD", snapshot / "nothing")).exists():
        time.sleep(0.02)
    print("startup warmup complete; container is ready")


if __name__ == "__main__":
    print(f"INFO loading {snapshot.name} in process {os.getpid()}")
    if os.environ.get("STANDIN_FAULT") == "crash":
        raise SystemExit("torch.OutOfMemoryError: CUDA out of memory")
    model = json.loads((snapshot / "config.json").read_text())
    # Each launch has rows of its own, as the real one has.
    sys.argv += ["--vocab", str(model["vocab_size"]), "--noise", str(model["noise"]), "--seed", str(os.getpid())]
    fake_vllm.FakeVllm = ForkServer
    fake_vllm.main()
