"""The library's C functions, its backends and its models."""

import ctypes
import os
from collections.abc import Callable
from ctypes import c_char_p, c_size_t, c_void_p
from typing import Any

from enginecompare.base.errors import MachineError
from enginecompare.libllama.layout import set_model_params


class Params(ctypes.Structure):
    """Larger than any of llama.cpp's. Such structs are passed and returned in memory, so the excess does no harm."""

    _fields_ = (("words", ctypes.c_uint64 * 128),)


class Library:
    def __init__(self, paths: list[str], program_folder: str) -> None:
        """The first is libllama. Functions are looked up in the last, and in all that it is linked with."""
        try:
            *_, self._library = map(ctypes.CDLL, paths)
        except OSError as error:
            raise MachineError(f"The library of llama.cpp cannot be loaded: {error}.") from None
        self._load_backends(program_folder, os.path.dirname(paths[0]))  # noqa: PTH120
        self.function("llama_backend_init", None)()

    def has(self, name: str) -> bool:
        return hasattr(self._library, name)

    def function(self, name: str, result: Any, *arguments: Any) -> Callable[..., Any]:
        if not self.has(name):
            raise MachineError(f"This build of llama.cpp lacks {name}: it is too old, or too new for ec.")
        function = self._library[name]
        function.restype, function.argtypes = result, arguments
        return function

    def _load_backends(self, *folders: str) -> None:
        """The official builds link none, and choose among several for this processor."""
        count = self.function("ggml_backend_reg_count", c_size_t)
        for folder in (*map(os.fsencode, folders), None):  # None is where the build was told that they would be
            if not count():
                self.function("ggml_backend_load_all_from_path", None, c_char_p)(folder)

    def system_info(self) -> str:
        return str(self.function("llama_print_system_info", c_char_p)().decode())

    def defaults(self, name: str) -> bytearray:
        return bytearray(self.function(name, Params)())

    def load_model(self, gguf: str, *, gpu_layers: int | None = None, vocab_only: bool = False) -> int:
        params = self.defaults("llama_model_default_params")
        set_model_params(params, gpu_layers=gpu_layers, vocab_only=vocab_only)
        load = self.function("llama_model_load_from_file", c_void_p, c_char_p, Params)
        if not (model := load(os.fsencode(gguf), Params.from_buffer(params))):
            raise MachineError(f"llama.cpp cannot load {gguf}.")
        return int(model)

    def vocabulary_of(self, model: int) -> tuple[int, int]:
        """Its address and its size."""
        vocab = self.function("llama_model_get_vocab", c_void_p, c_void_p)(model)
        return vocab, self.function("llama_vocab_n_tokens", ctypes.c_int32, c_void_p)(vocab)
