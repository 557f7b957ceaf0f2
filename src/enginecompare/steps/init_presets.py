"""The sizes that `ec init` offers, and a rough idea of what each costs."""

from dataclasses import dataclass

from enginecompare.base.jsonio import Json

# Weights a second on two CPU cores. In cpu-demo, 135M weights prefill at about 250 tokens/s and decode at about 35.
_PREFILL_RATE = 135e6 * 250
_DECODE_RATE = 135e6 * 35
_ASSUMED_SERVER = {"prefill_tok_s": 1000, "decode_tok_s": 50}
_START_S = 10


@dataclass(frozen=True)
class Preset:
    windows: int
    window_tokens: int
    prompts: int
    lengths: tuple[int, ...]
    levels: tuple[int, ...]
    replicates: int
    max_tokens: int
    caps: tuple[int, ...]
    long_replicates: int


PRESETS = {
    "small": Preset(8, 256, 2, (256,), (1, 2), 5, 32, (192,), 2),
    "medium": Preset(32, 1024, 4, (1024, 4096), (1, 4), 5, 256, (2048,), 8),
    "large": Preset(64, 2048, 4, (1024, 8192, 32_768), (1, 4, 16), 5, 1024, (8192, 32_768), 8),
}


def estimate(preset: Preset, blocks: str, captured: int, served: int, weights: float | None, vocab: int) -> Json:
    """Seconds on two CPU cores, or with `weights` unknown on a server of ordinary speed; and bytes of rows."""
    prefill, decode = (_PREFILL_RATE / weights, _DECODE_RATE / weights) if weights else _ASSUMED_SERVER.values()
    tokens = preset.windows * preset.window_tokens * captured * ("q" in blocks)
    requests = preset.replicates * sum(preset.prompts if level == 1 else level for level in preset.levels)
    grid = sum(requests * (length / prefill + preset.max_tokens / decode) for length in preset.lengths)
    replies = preset.prompts * preset.long_replicates * sum(preset.caps) / decode
    seconds = tokens / prefill + served * (
        (grid * 1.4 + 2 * _START_S) * ("t" in blocks) + (replies + _START_S) * ("l" in blocks)
    )
    return {
        "seconds": round(seconds + _START_S * captured),
        "assumes": "two CPU cores" if weights else "servers that decode 50 tokens/s",
        "row_bytes": 4 * vocab * tokens,
    }
