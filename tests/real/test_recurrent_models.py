"""Rows in chunks equal those of one pass, for tiny models of the real transformers with random weights."""

import numpy as np
import pytest
from support import needs_cpu_extra

from enginecompare.base.errors import MachineError
from enginecompare.base.windows import Window, last_rows
from enginecompare.engines.adapter import ArmSetup
from enginecompare.engines.hf_transformers import TransformersEngine
from enginecompare.protocol.model import Arm
from enginecompare.runs.settings import Settings

pytestmark = needs_cpu_extra

ATTENTION = {"num_attention_heads": 4, "num_key_value_heads": 2, "intermediate_size": 64}
SIZES = {
    "llama": ATTENTION,
    "mamba": {},
    "falcon_mamba": {},
    "jamba": ATTENTION | {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1, "use_mamba_kernels": False},
    "bamba": ATTENTION | {"attn_layer_indices": [1], "mamba_n_heads": 8, "mamba_d_head": 8, "mamba_d_state": 16},
    "rwkv": {},
}
WINDOW = Window("w", np.random.default_rng(0).integers(1, 90, 40), last_rows(40, 30))


@pytest.mark.parametrize("shape", ["prefill", "decode"])
@pytest.mark.parametrize("model_type", SIZES)
def test_rows_are_those_of_one_pass_or_the_arm_is_refused(tmp_path, model_type, shape):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    sizes = {"vocab_size": 96, "hidden_size": 32, "num_hidden_layers": 2, "initializer_range": 0.2} | SIZES[model_type]
    AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **sizes)).save_pretrained(tmp_path)
    model = AutoModelForCausalLM.from_pretrained(tmp_path).eval()
    expected = model(torch.tensor(WINDOW.tokens[None]), use_cache=False).logits[0, WINDOW.rows].detach().numpy()

    arm = Arm(engine="transformers", settings={"chunk_tokens": 16}, shape=shape)
    setup = ArmSetup(name="a", arm=arm, machine=Settings(), work=tmp_path, paths={"model": tmp_path})
    try:
        with TransformersEngine(setup).scorer(None) as scorer:
            rows, chunk_tokens = np.concatenate(list(scorer.rows(WINDOW))), scorer.facts()["settings"]["chunk_tokens"]
    except MachineError as error:
        assert shape == "decode" and model_type != "llama" and 'Use shape = "prefill"' in str(error)
        return
    print(model_type, shape, chunk_tokens)
    np.testing.assert_allclose(rows, expected, atol=2e-3)
    assert chunk_tokens == 16 or model_type != "llama"
