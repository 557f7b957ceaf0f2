"""GGUF files that have a header and a few weights, and are no model."""

import gguf
import numpy as np


def write_gguf(path, weights=64, vocab=8, template="{{ messages[0].content }}", dtype="float32"):
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(1024)
    if vocab:
        writer.add_token_list([f"t{index}" for index in range(vocab)])
    writer.add_chat_template(template)
    if dtype == "Q8_0":
        blocks = np.zeros(weights // 32 * 34, np.uint8)
        writer.add_tensor("output.weight", blocks, raw_dtype=gguf.GGMLQuantizationType.Q8_0)
    else:
        writer.add_tensor("output.weight", np.zeros(weights, dtype))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
