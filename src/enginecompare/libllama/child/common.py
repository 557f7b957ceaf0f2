"""Loading a model as llama-server does: its own parser reads the flags, the variables and config.ini.

These are C++ functions, called by their mangled names. No field of their structs is touched, so none has to be known.
"""

import ctypes
import os
from collections.abc import Callable
from ctypes import c_bool, c_char_p, c_int, c_void_p
from typing import Any

from enginecompare.base.errors import MachineError
from enginecompare.libllama.child.library import Library, Params

_ROOM_BYTES = 1 << 20
# The server's number among llama.cpp's programs, and then any other that it may come to have.
_PROGRAMS = (12, *range(40))
_ONLY_THE_SERVERS = "--metrics"


def _with_switches(library: Library, name: str, result: Any, *arguments: Any) -> Callable[..., Any]:
    """From one version to the next, a function gains or loses a last argument that is false by default."""
    extra = next((count for count in range(3) if library.has(name + "b" * count)), 0)
    function = library.function(name + "b" * extra, result, *arguments, *[c_bool] * extra)
    return lambda *given: function(*given, *[False] * extra)


def _parsed(library: Library, program: int, arguments: list[str]) -> Any:
    # Not every build exports the constructor of common_params, but this struct begins with one.
    params = ctypes.create_string_buffer(_ROOM_BYTES)
    _with_switches(library, "_ZN21common_preset_contextC1E13llama_example", None, c_void_p, c_int)(params, program)
    name = "_Z19common_params_parseiPPcR13common_params13llama_examplePFviS0_E"
    parse = library.function(name, c_bool, c_int, c_void_p, c_void_p, c_int, c_void_p)
    words = [os.fsencode(word) for word in ("llama-server", *arguments)]
    return params if parse(len(words), (c_char_p * len(words))(*words), params, program, None) else None


class ServedModel:
    def __init__(self, library: Library, arguments: list[str]) -> None:
        tries = (_parsed(library, program, [_ONLY_THE_SERVERS, *arguments]) for program in _PROGRAMS)
        self._params = next(filter(None, tries), None)  # the model points into it
        if self._params is None:
            raise MachineError("llama.cpp's library refuses the server's flags.")
        load = _with_switches(library, "_Z23common_init_from_paramsR13common_params", Params, c_void_p)
        result = load(self._params).words[0]
        self.model: int = library.function("_ZN18common_init_result5modelEv", c_void_p, c_void_p)(result)
        self.context: int = library.function("_ZN18common_init_result7contextEv", c_void_p, c_void_p)(result)
