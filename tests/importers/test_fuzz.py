"""Fuzzes the readers with mutated configs and tensors. HF_LOWBIT_FUZZ sets the number of iterations."""

import copy
import random

from hf_lowbit.formats import FormatError
from hf_lowbit.importers import ModuleTensors, find_reader, repack_weight
from tests.support.fuzzing import FUZZ_ITERATIONS, limit_resources, mutate_config, mutate_tensor
from tests.support.third_party_packers import (
    FP8_CONFIG,
    NF4_CONFIG,
    GroupQuantizedMatrix,
    add_key_prefix,
    make_awq_config,
    make_compressed_tensors_config,
    make_fp8_tensors,
    make_gptq_config,
    make_mxfp4_tensors,
    make_nf4_tensors,
)


def make_seed_corpus():
    """Return a valid (config, tensors) pair for each supported format."""
    quantized = GroupQuantizedMatrix.generate_random(32, 64)
    dynamic = {".*": {"bits": 3}, "-:x": {}}
    extra_config = {"m": {"bits": 4}, ".*x": {"bits": 16}}
    auto_round_config = make_gptq_config(
        quant_method="auto-round", packing_format="auto_round:auto_gptq", extra_config=extra_config
    )
    return [
        (
            make_gptq_config(desc_act=True, checkpoint_format="gptq"),
            GroupQuantizedMatrix.generate_random(32, 64, shuffled=True).pack_gptq(),
        ),
        (
            make_gptq_config(gptqmodel_version="4.2.5", dynamic=dynamic),
            GroupQuantizedMatrix.generate_random(32, 64, bits=3).pack_gptq(),
        ),
        (auto_round_config, quantized.pack_gptq()),
        (make_awq_config("gemm"), quantized.pack_awq_gemm()),
        (make_awq_config("gemv"), quantized.pack_awq_gemv()),
        (make_awq_config("gemv_fast"), quantized.pack_awq_interleaved()),
        (make_compressed_tensors_config(), quantized.pack_compressed_tensors()),
        (FP8_CONFIG, make_fp8_tensors(20, 140)[0]),
        ({"quant_method": "mxfp4"}, make_mxfp4_tensors(2, 16, 64)[0]),
        (NF4_CONFIG, make_nf4_tensors(16, 64, double_quant=True)[0]),
    ]


def test_mutated_checkpoint_imports_or_raises_format_error():
    rng = random.Random(0)
    corpus = make_seed_corpus()
    imported_count = 0
    error_count = 0
    for _ in range(FUZZ_ITERATIONS):
        seed_config, seed_tensors = rng.choice(corpus)
        config = copy.deepcopy(seed_config)
        tensors = dict(seed_tensors)
        for _ in range(rng.randint(1, 2)):
            key = rng.choice(list(tensors))
            if rng.random() < 0.4:
                mutate_config(rng, config)
            elif rng.random() < 0.1 and len(tensors) > 1:
                del tensors[key]
            else:
                tensors[key] = mutate_tensor(rng, tensors[key])
        tensors = add_key_prefix("m", tensors)
        try:
            with limit_resources():
                reader = find_reader(config)
                modules = [ModuleTensors(tensors=tensors, prefix=prefix) for prefix in reader.find_prefixes(tensors)]
                weights = [repack_weight(reader.read_weight(module)) for module in modules]
        except FormatError as error:
            assert 0 < len(str(error)) < 1000
            assert str(error).isprintable()
            error_count += 1
            continue
        for weight in weights:
            imported_count += 1
            weight.validate_structure()
            assert weight.layout.nbytes < 1 << 17
    assert imported_count
    assert error_count
