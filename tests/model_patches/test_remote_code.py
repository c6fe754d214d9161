import pytest
import torch
from torch.nn import functional as F

from hf_lowbit import LowBitConfig
from hf_lowbit.layers import QuantizedLayer
from tests.support.parity import ParityChecker, compute_quantized_fraction, run_forward
from tests.support.remote_code_stubs import REMOTE_CODE_STUBS, build_stub


@pytest.mark.parametrize("model_type", REMOTE_CODE_STUBS)
def test_stub_passes_parity_checks(model_type, tmp_path):
    parity = ParityChecker(*build_stub(model_type), tmp_path)
    if REMOTE_CODE_STUBS[model_type].quirk == "normalized head":  # rounding leaves rows only near unit length
        head = parity.reference.lm_head
        assert torch.allclose(head.weight, F.normalize(parity.original.lm_head.weight), atol=0.02)
        head.forward = lambda x: F.linear(x, head.weight)
    parity.check_all()
    assert compute_quantized_fraction(parity.model, parity.original) > 0.95

    names = REMOTE_CODE_STUBS[model_type]
    assert parity.model.get_submodule(names.head).layouts["weight"].encoding.bits > 4
    block = parity.model.get_submodule(names.layers)[0]
    if (
        len(names.up) == 2
        and names.quirk not in ("rescaling", "partial lora")
        and model_type not in WRAPPER_MODEL_TYPES
    ):
        assert getattr(block, names.mlp).merged_layers == names.up


WRAPPER_MODEL_TYPES = ("internvl_chat", "multi_modality")  # their inner models have separate configs and entries


def test_phixtral_router_stays_float(tmp_path):
    moe = ParityChecker(*build_stub("phi-msft"), tmp_path).model.transformer.h[0].moe
    assert not isinstance(moe.gate, QuantizedLayer)
    assert all(isinstance(expert.fc1, QuantizedLayer) for expert in moe.mlp)


def test_only_generate_skips_prompt_logits(tmp_path):
    parity = ParityChecker(*build_stub("internlm2"), tmp_path)
    lengths = []
    parity.model.output.register_forward_hook(lambda module, args, output: lengths.append(output.shape[1]))
    run_forward(parity.model, parity.inputs)
    parity.model.generate(**parity.inputs, max_new_tokens=2, pad_token_id=0)
    assert lengths == [12, 1, 1]


def test_glm_stays_finite_on_fp16_overflow(tmp_path):
    model, inputs = build_stub("chatglm")
    model.transformer.encoder.layers[0].mlp.dense_4h_to_h.weight.data *= 1e5
    assert run_forward(model.half(), inputs).isnan().any()
    assert (
        run_forward(ParityChecker(model, inputs, tmp_path, LowBitConfig(balance=False)).model, inputs).isfinite().all()
    )
