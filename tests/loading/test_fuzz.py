"""Mutated checkpoints load or raise `ValueError`. HF_LOWBIT_FUZZ sets the number of mutations."""

import json
import random

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from transformers import AutoModelForCausalLM

import hf_lowbit
from hf_lowbit import LowBitConfig
from hf_lowbit.checkpoints import single_file
from hf_lowbit.model_patches import PlanOverrides
from tests.support.fuzzing import FUZZ_ITERATIONS, limit_resources, mutate_config, mutate_tensor
from tests.support.weights import make_random_weight


def build_meta_module():
    return nn.Sequential(*(nn.Linear(64, row_count, device="meta") for row_count in (64, 64, 20)))


def assert_valid_module(module):
    """Validate each packed weight. No forward pass runs, because a mutant may need an uncompiled kernel."""
    for layer in module.modules():
        if isinstance(layer, hf_lowbit.LowBitLinear):
            layer.get_packed_weight().validate_structure()
            assert layer.weight.nbytes < 1 << 15 and layer.get_packed_weight().data.data_ptr() % 4 == 0
    assert "\x1b" not in str(hf_lowbit.report(module))


@pytest.fixture
def module_file(tmp_path):
    module = build_meta_module().to_empty(device="cpu")
    for parameter in module.parameters():
        nn.init.normal_(parameter)
    hf_lowbit.quantize(module, LowBitConfig("nf4", modules_to_not_convert=["1"], overrides={"2": "sym_int8"}))
    module[0].set_packed_weight("weight", make_random_weight(64, 64, permutation=64, column_scale=True))
    hf_lowbit.save(module, tmp_path / "module.safetensors")
    return tmp_path / "module.safetensors"


def assert_loads_or_raises(attempt_count, load_mutant):
    loaded_count = 0
    for _ in range(attempt_count):
        with limit_resources():
            try:
                module = load_mutant()
            except ValueError as error:
                assert 0 < len(str(error)) < 3000 and "\x1b" not in str(error)
            else:
                assert_valid_module(module)
                loaded_count += 1
    assert 0 < loaded_count < attempt_count


def test_mutated_metadata_or_tensor_loads_or_raises(module_file):
    rng = random.Random(0)
    text = json.dumps(single_file.read_module_file(module_file)[0].to_dict())
    stored_tensors = load_file(module_file)

    def load_mutant():
        fields = json.loads(text)
        tensors = dict(stored_tensors)
        for _ in range(rng.randint(1, 2)):
            if (random_value := rng.random()) < 0.85:
                mutate_config(
                    rng,
                    fields["weights"] if random_value < 0.5 and fields.get("weights") == original_metadata else fields,
                )
            else:
                name = rng.choice(list(tensors))
                tensors[name] = mutate_tensor(rng, tensors[name]).contiguous()
        description = LowBitConfig.from_dict(fields).description
        single_file.load_into_module(module := build_meta_module(), description or {}, tensors, PlanOverrides())
        return module

    original_metadata = json.loads(text)["weights"]
    assert_loads_or_raises(FUZZ_ITERATIONS * 3 // 4, load_mutant)


def test_mutated_file_loads_or_raises(module_file):
    rng = random.Random(0)
    original = module_file.read_bytes()
    header_size = 8 + int.from_bytes(original[:8], "little")

    def load_mutant():
        content = bytearray(original)
        for _ in range(rng.randint(1, 2)):
            content[rng.randrange(header_size + 100)] = rng.choice(b'0123456789-."[\\\0\xff')
        module_file.unlink()
        module_file.write_bytes(content[: rng.randrange(len(content))] if rng.random() < 0.05 else content)
        return hf_lowbit.load(build_meta_module(), module_file)

    assert_loads_or_raises(FUZZ_ITERATIONS // 4, load_mutant)


@pytest.mark.filterwarnings("ignore")
def test_mutated_transformers_config_loads_or_raises(quantized_checkpoint):
    rng = random.Random(0)
    text = (quantized_checkpoint / "config.json").read_text()

    def load_mutant():
        config = json.loads(text)
        fields = config["quantization_config"]
        mutate_config(rng, fields["weights"] if rng.random() < 0.5 else fields)
        (quantized_checkpoint / "config.json").write_text(
            json.dumps(config | {"quantization_config": fields | {"quant_method": "lowbit"}})
        )
        return AutoModelForCausalLM.from_pretrained(quantized_checkpoint, dtype=torch.float32)

    assert_loads_or_raises(FUZZ_ITERATIONS // 50, load_mutant)
