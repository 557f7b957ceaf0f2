"""A model's context, and forward passes through either of llama.cpp's two interfaces for batches."""

import ctypes
from ctypes import POINTER, c_bool, c_int8, c_int32, c_void_p

from enginecompare.base.errors import MachineError
from enginecompare.libllama.child.library import Library, Params
from enginecompare.libllama.layout import set_context_params
from enginecompare.libllama.settings import ContextSettings

_COUNTS = {
    "context": "llama_n_ctx",
    "batch": "llama_n_batch",
    "ubatch": "llama_n_ubatch",
    "threads": "llama_n_threads",
    "threads_batch": "llama_n_threads_batch",
}
_DECODE = 1


class _Batch(ctypes.Structure):
    _fields_ = (
        ("n_tokens", c_int32),
        ("token", POINTER(c_int32)),
        ("embd", c_void_p),
        ("pos", POINTER(c_int32)),
        ("n_seq_id", POINTER(c_int32)),
        ("seq_id", POINTER(POINTER(c_int32))),
        ("logits", POINTER(c_int8)),
    )


class _PlainBatches:
    def __init__(self, library: Library, context: int, size: int) -> None:
        self._context = context
        self._batch = library.function("llama_batch_init", _Batch, c_int32, c_int32, c_int32)(size, 0, 1)
        self._decode = library.function("llama_decode", c_int32, c_void_p, _Batch)
        for index in range(size):
            self._batch.n_seq_id[index], self._batch.seq_id[index][0] = 1, 0

    def run(self, position: int, tokens: list[int], wanted: set[int]) -> int:
        batch = self._batch
        batch.n_tokens = len(tokens)
        for index, token in enumerate(tokens):
            batch.token[index], batch.pos[index], batch.logits[index] = token, position + index, index in wanted
        return int(self._decode(self._context, batch))


class _ExtendedBatches:
    def __init__(self, library: Library, context: int) -> None:
        self._context = context
        self._batch = library.function("llama_batch_ext_init", c_void_p, c_void_p)(context)
        self._clear = library.function("llama_batch_ext_clear", None, c_void_p)
        self._add = library.function("llama_batch_ext_add_token", c_int32, c_void_p, c_int32, c_int32)
        self._place = library.function("llama_batch_ext_set_pos", c_bool, c_void_p, c_int32, POINTER(c_int32))
        self._want = library.function("llama_batch_ext_set_output_logits", c_bool, c_void_p, c_int32, c_bool)
        self._process = library.function("llama_process", c_int32, c_void_p, c_int32, c_void_p)

    def run(self, position: int, tokens: list[int], wanted: set[int]) -> int:
        batch = self._batch
        self._clear(batch)
        for index, token in enumerate(tokens):
            axes = (c_int32 * 4)(*[position + index] * 4)  # a model that also sees images has up to four
            is_added = self._add(batch, 0, token) == index
            if not (is_added and self._place(batch, index, axes) and self._want(batch, index, index in wanted)):
                raise MachineError(f"llama.cpp refused the token at position {position + index}.")
        return int(self._process(self._context, _DECODE, batch))


def load_with_settings(library: Library, gguf: str, settings: ContextSettings) -> tuple[int, int]:
    """A model and its context, for a build that cannot read the server's flags."""
    params = library.defaults("llama_context_default_params")
    set_context_params(params, settings, has_flash_enum=library.has("llama_flash_attn_type_name"))
    model = library.load_model(gguf, gpu_layers=settings.gpu_layers)
    context = library.function("llama_init_from_model", c_void_p, c_void_p, Params)(model, Params.from_buffer(params))
    if context:
        set_threads = library.function("llama_set_n_threads", None, c_void_p, c_int32, c_int32)
        set_threads(context, settings.threads, settings.threads_batch)
    return model, context


class Context:
    def __init__(self, library: Library, model: int, context: int) -> None:
        if not context:
            raise MachineError(f"llama.cpp cannot {'run this model with these settings' if model else 'load it'}.")
        _, self.vocab = library.vocabulary_of(model)
        getters = _COUNTS | ({"context": "llama_n_ctx_seq"} if library.has("llama_n_ctx_seq") else {})
        self.counts = {name: library.function(getter, c_int32, c_void_p)(context) for name, getter in getters.items()}
        self._context, self._memory = context, library.function("llama_get_memory", c_void_p, c_void_p)(context)
        self._clear = library.function("llama_memory_clear", None, c_void_p, c_bool)
        self._logits = library.function("llama_get_logits_ith", c_void_p, c_void_p, c_int32)
        self._batches = (
            _ExtendedBatches(library, context)
            if library.has("llama_process")
            else _PlainBatches(library, context, self.counts["batch"])
        )

    def forward(self, position: int, tokens: list[int], wanted: list[int]) -> None:
        if position == 0:
            self._clear(self._memory, True)
        if status := self._batches.run(position, tokens, set(wanted)):
            raise MachineError(f"llama.cpp failed with status {status} at position {position}.")

    def copy_rows(self, offsets: list[int], target: int) -> None:
        """Write rows of the last pass to the address `target`."""
        row_bytes = self.vocab * ctypes.sizeof(ctypes.c_float)
        for number, offset in enumerate(offsets):
            if not (row := self._logits(self._context, offset)):
                raise MachineError(f"llama.cpp gave no logits for token {offset} of a pass.")
            ctypes.memmove(target + number * row_bytes, row, row_bytes)
