"""The ways in which OpenAI-compatible servers want the same request spelt."""

import json
from dataclasses import dataclass

from enginecompare.base.jsonio import Json

LLAMA_CPP_NEUTRAL = (("top_k", 0), ("min_p", 0.0), ("repeat_penalty", 1.0))


@dataclass(frozen=True, kw_only=True)
class Dialect:
    limit_field: str = "max_tokens"
    rejected_fields: tuple[str, ...] = ()
    """Fields that the server refuses, and that are therefore left out."""
    neutral_sampling: tuple[tuple[str, int | float], ...] = ()
    """Samplers that the server turns on unless it is told not to."""
    needs_do_sample: bool = False
    """transformers stays greedy at any temperature unless its generation_config says otherwise."""

    def spell(self, body: Json) -> Json:
        """A request in this dialect, from one in the study's."""
        spelt = dict(self.neutral_sampling) | {
            self.limit_field if name == "max_tokens" else name: value
            for name, value in body.items()
            if name not in self.rejected_fields
        }
        if self.needs_do_sample:
            # What is not named here comes from the checkpoint.
            sampling = {"do_sample": True, "top_k": 0, "min_p": 0.0} if body.get("temperature") else {}
            spelt.setdefault("generation_config", json.dumps(sampling | {"repetition_penalty": 1.0}))
        return spelt
