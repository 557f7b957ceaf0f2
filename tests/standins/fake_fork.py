"""The entry point of the vLLM fork's image: HTTP answers first, and the ready line comes after a warm-up.

The warm-up lasts as long as the fault `hold`. The fault `crash` ends the server as it loads.
"""

import json
import os
import random
import sys
import threading
import time
from pathlib import Path

import fake_vllm
from faults import fault_in
from toy_chat import chat_script

snapshot = Path(sys.argv[1])


class ForkServer(fake_vllm.FakeVllm):
    def __init__(self, options):
        super().__init__(options)
        self.chat = chat_script(snapshot, options.served_model_name, "reasoning", tokens_per_event=2)
        print("INFO GPU KV cache size: 4,707,515 tokens")
        threading.Thread(target=warm_up, daemon=True).start()


def warm_up():
    while fault_in(snapshot.parents[1]) == "hold":
        time.sleep(0.02)
    print("startup warmup complete; container is ready")


if __name__ == "__main__":
    seed = random.randrange(10**6)
    print(f"INFO loading {snapshot.name} with seed {seed}")
    if kernels := os.environ.get("TRITON_CACHE_DIR"):
        print("INFO kernels are", "cached" if Path(kernels).exists() else "compiled")
        Path(kernels).mkdir(exist_ok=True)
        Path(kernels, "kernel.cubin").write_text("compiled")
    if fault_in(snapshot.parents[1]) == "crash":
        raise SystemExit("torch.OutOfMemoryError: CUDA out of memory")
    model = json.loads((snapshot / "config.json").read_text())
    # Each launch has rows of its own, as the real one has.
    sys.argv += ["--vocab", str(model["vocab_size"]), "--noise", str(model["noise"]), "--seed", str(seed)]
    fake_vllm.FakeVllm = ForkServer
    fake_vllm.main()
