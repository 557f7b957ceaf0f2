"""What llama.cpp logs as it loads a model, in its server, in its library and within Ollama."""

import re
from collections import Counter

_MIB = 2**20
_LOADING = "loading model tensors"
_ON_THE_HOST = re.compile(r"CPU|AMX|BLAS|.*_Host$")


class LoadLog:
    def __init__(self, text: str) -> None:
        # To fit a model to the GPU, it is first loaded in trial, with no weights. A draft model comes after it.
        loads = text.split(_LOADING)[1:]
        real = (load for load in loads if re.search(r"model buffer size = +(?!0\.00)\d", load))
        self.is_told = bool(loads)
        self._whole, self._text = text, next(real, loads[-1] if loads else text)

    def _last(self, pattern: str) -> re.Match[str] | None:
        return next(reversed(list(re.finditer(pattern, self._text))), None)

    @property
    def cache_types(self) -> tuple[str, str] | None:
        """None where it is not said, and for a recurrent model, whose state old builds report in the same words."""
        caches = set(re.findall(r"\bK \((\w+)\):.*\bV \((\w+)\):", self._text))
        if not caches or (self.is_recurrent and caches == {("f32", "f32")}):
            return None
        return "+".join(sorted({k for k, _ in caches})), "+".join(sorted({v for _, v in caches}))

    @property
    def is_recurrent(self) -> bool:
        return bool(re.search(r"llama_(memory|kv_cache)_recurrent", self._text))

    @property
    def flash_attention(self) -> bool | None:
        """Where it was left to the build, a later line says what became of it."""
        said = re.findall(
            r"(?:flash_attn\s+=|Flash Attention(?: was auto, set to| not supported, set to)?) (\w+)", self._text
        )
        words = {"1": True, "enabled": True, "0": False, "disabled": False}
        return next((words[word] for word in reversed(said) if word in words), None)

    def count(self, name: str) -> int | None:
        """A size of the context, such as `n_seq_max`."""
        return int(found[1]) if (found := self._last(rf"llama_context: {name} += (\d+)")) else None

    @property
    def settings(self) -> dict[str, object]:
        """Those that it tells, under the names that they have in a capture."""
        type_k, type_v = self.cache_types or (None, None)
        said = {"ubatch": self.count("n_ubatch"), "cache_type_k": type_k, "cache_type_v": type_v}
        return {
            name: one for name, one in (said | {"flash_attention": self.flash_attention}).items() if one is not None
        }

    @property
    def offloaded(self) -> tuple[int, int] | None:
        """The layers on a GPU, and all layers."""
        found = self._last(r"offloaded (\d+)/(\d+) layers")
        return (int(found[1]), int(found[2])) if found else None

    @property
    def gpu_bytes(self) -> dict[str, int]:
        """The weights on each device."""
        sizes: Counter[str] = Counter()
        for buffer, mib in re.findall(r"(\S+) model buffer size = +([\d.]+) MiB", self._text):
            if not _ON_THE_HOST.match(buffer):
                sizes[buffer.partition("_")[0]] += round(float(mib) * _MIB)
        return dict(sizes)

    def description_of(self, device: str) -> str:
        said = re.search(rf"using device {re.escape(device)} \((.*?)\)(?: \([^()]*\))? - ", self._whole)
        return said[1] if said else device

    def placing_flags(self) -> list[str]:
        """Those that put every tensor where it is now, whatever memory is free. It takes a verbose log."""
        if not (self.offloaded and self.gpu_bytes):
            return []
        flags = ["--gpu-layers", str(self.offloaded[0]), "--ctx-size", str(self.count("n_ctx") or 0)]
        layers = Counter(dict(re.findall(r"layer +(\d+) assigned to device (\w+)", self._text)).values())
        devices = list(dict.fromkeys(re.findall(r"using device (\w+) \(", self._whole)))
        if len(layers.keys() & devices) > 1:
            flags += ["--tensor-split", ",".join(str(layers[device]) for device in devices)]
        moved: dict[str, list[str]] = {}
        for name, buffer in re.findall(r"tensor (\S+) \(.*\) buffer type overridden to (\S+)", self._text):
            moved.setdefault("CPU" if _ON_THE_HOST.match(buffer) else buffer, []).append(re.escape(name))
        overrides = ",".join(f"^({'|'.join(names)})$={buffer}" for buffer, names in moved.items())
        return flags + ["--override-tensor", overrides] * bool(moved)
