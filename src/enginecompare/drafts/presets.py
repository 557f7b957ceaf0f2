"""The sizes that `ec init` offers, and a rough idea of what each costs."""

from dataclasses import dataclass
from typing import NamedTuple

from enginecompare.protocol.model import Margins

# Weights a second on two CPU cores. In cpu-demo, 135M weights prefill at about 250 tokens/s and decode at about 35.
_PREFILL_RATE = 135e6 * 250
_DECODE_RATE = 135e6 * 35


@dataclass(frozen=True)
class Preset:
    windows: int
    window_tokens: int
    prompts: int
    """How many the selection `prompts` takes."""
    lengths: tuple[int, ...]
    levels: tuple[int, ...]
    max_tokens: int
    caps: tuple[int, ...]
    long_prompts: int
    """How many of them Block L sends, once in each stage."""
    generated_prompts: int
    generated_tokens: int
    long_tokens: int
    """This and the two before it are those of the panel of generated text."""


# With these counts of long prompts, an arm whose loops lie at the margin passes in under 3% of trials.
PRESETS = {
    "small": Preset(8, 256, 32, (256,), (1, 2), 32, (192,), 24, 64, 64, 1024),
    "medium": Preset(32, 1024, 64, (1024, 4096), (1, 4), 256, (2048,), 36, 128, 256, 4096),
    "large": Preset(64, 2048, 64, (1024, 8192, 32_768), (1, 4, 16), 1024, (8192, 32_768), 64, 256, 512, 32_768),
}

# The others are a protocol's defaults. No failure in 17 batches or prompts rules out a rate of 15%, not of 10%.
MARGINS = Margins(errors=0.15)

START_S = 10
"""To start an engine."""


class Rates(NamedTuple):
    """Tokens a second."""

    prefill: float
    decode: float
    assumes: str

    @classmethod
    def of(cls, weights: float | None) -> "Rates":
        if weights is None:
            return cls(1000, 50, "servers that decode 50 tokens/s")
        return cls(_PREFILL_RATE / weights, _DECODE_RATE / weights, "two CPU cores")
