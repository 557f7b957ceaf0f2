"""The settings of an Ollama arm. Ollama itself ignores a name that it does not know."""

from typing import Literal

from pydantic import ConfigDict, Field, PositiveInt

from enginecompare.protocol.fields import Record

OF_THE_SERVER = ("num_parallel", "flash_attention", "kv_cache_type")


class OllamaOptions(Record):
    """Those in `OF_THE_SERVER` become its variables, and the others but `template` parameters of the model.

    Temperature, top-p, seed and length come with each request, and would override a parameter.
    """

    model_config = ConfigDict(alias_generator=lambda name: name.replace("_", "-"), populate_by_name=True)

    template: Literal["gguf", "ollama"] = "gguf"
    num_parallel: PositiveInt | None = None
    flash_attention: bool | None = None
    kv_cache_type: Literal["f16", "q8_0", "q4_0"] | None = None
    num_ctx: PositiveInt | None = None
    num_thread: PositiveInt | None = None
    num_batch: PositiveInt | None = None
    num_gpu: int | None = None
    main_gpu: int | None = None
    num_keep: int | None = None
    use_mmap: bool | None = None
    top_k: int = Field(0, ge=0)
    repeat_penalty: float = 1.0
    repeat_last_n: int | None = None
    min_p: float | None = None
    typical_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
