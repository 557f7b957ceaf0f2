"""Where an engine computes, as far as it tells."""

from enginecompare.base.files import format_bytes
from enginecompare.base.jsonio import Json
from enginecompare.base.stored import Stored
from enginecompare.base.text import listing
from enginecompare.libllama.load_log import LoadLog
from enginecompare.sources.gguf_header import GgufHeader

# Sizes are logged rounded, and tensors are padded.
_SLACK = 0.03


class Placement(Stored):
    """Where the weights are."""

    devices: list[str]
    """The GPUs that hold any. With none, the engine computes on the CPU."""
    gpu_layers: int | None = None
    layers: int | None = None
    spilled_bytes: int = 0
    """So much that a GPU could have held is on the CPU."""

    @classmethod
    def of_llama_cpp(cls, log: LoadLog, model: GgufHeader) -> "Placement":
        if not log.gpu_bytes:
            return cls(devices=[])
        # The table of input embeddings always stays on the CPU.
        whole = sum(one.size_bytes for one in model.tensors if not one.name.endswith("token_embd.weight"))
        rest, (gpu_layers, layers) = whole - sum(log.gpu_bytes.values()), log.offloaded or (None, None)
        devices = list(map(log.description_of, log.gpu_bytes))
        return cls(devices=devices, gpu_layers=gpu_layers, layers=layers, spilled_bytes=rest * (rest > _SLACK * whole))

    @classmethod
    def stated_in(cls, facts: Json) -> "Placement | None":
        return cls.model_validate(facts["placement"]) if facts.get("placement") else None

    @property
    def is_split(self) -> bool:
        return bool(self.devices) and (self.spilled_bytes > 0 or self.gpu_layers != self.layers)

    def in_words(self) -> str:
        if not self.is_split:
            return listing(self.devices) or "the CPU"
        layers = [f"{self.gpu_layers} of {self.layers} layers"] * (self.gpu_layers != self.layers)
        spill = [f"{format_bytes(self.spilled_bytes)} on the CPU"] * (self.spilled_bytes > 0)
        return f"{listing(self.devices)} ({', '.join(layers + spill)})"
