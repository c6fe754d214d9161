"""Each reader, against the independent packers of the test support package."""

import pytest
import torch

from hf_lowbit.importers import CheckpointError, ModuleTensors, find_reader, repack_weight
from hf_lowbit.kernels import ops, reference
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

MODULE_NAME = "model.layers.0.mlp.down_proj"
LEGACY_3_BIT_WORD_OFFSETS = (0x24924924, 0x92492492, 0x49249249)


def read_matrix(config, tensors_by_suffix):
    reader = find_reader(config)
    tensors = add_key_prefix(MODULE_NAME, tensors_by_suffix)
    (prefix,) = reader.find_prefixes(tensors)
    return reader.read_weight(ModuleTensors(tensors=tensors, prefix=prefix))


def assert_imports_exactly(config, tensors, expected, backend=ops):
    weight = repack_weight(read_matrix(config, tensors))
    weight.validate_structure()
    assert torch.equal(backend.dequantize(weight, torch.float32), expected)
    return weight.layout


@pytest.mark.parametrize("backend", [reference, pytest.param(ops, marks=pytest.mark.slow)])  # a compile per case
@pytest.mark.parametrize("bits", [2, 3, 4, 8])
@pytest.mark.parametrize("group_size", [-1, 8, 16, 24, 32, 48, 64, 96, 128, 1024])
@pytest.mark.parametrize("shuffled", [False, True])
def test_gptq_with_any_group_size_imports_exactly(bits, group_size, shuffled, backend):
    quantized = GroupQuantizedMatrix.generate_random(40, 288, bits, group_size, shuffled=shuffled)
    layout = assert_imports_exactly(
        make_gptq_config(bits, group_size, desc_act=shuffled), quantized.pack_gptq(), quantized.float_weight, backend
    )
    if group_size in (-1, 16, 32, 64, 128) and not shuffled:
        assert not layout.permutation


def test_groups_of_unequal_size_import_exactly():
    quantized = GroupQuantizedMatrix.generate_random(16, 256)
    quantized.group_indices = torch.tensor([0, 2, 3, 7])[torch.randint(4, (256,))]
    assert_imports_exactly(make_gptq_config(), quantized.pack_gptq(), quantized.float_weight)


@pytest.mark.parametrize("dtype", [torch.int8, torch.int16])
def test_gptq_in_8_and_16_bit_words_imports_exactly(dtype):
    quantized = GroupQuantizedMatrix.generate_random(32, 64)
    assert_imports_exactly(
        make_gptq_config(gptqmodel_version="2.2.0"),
        quantized.pack_gptq(word_offsets=[0x11111111], dtype=dtype),
        quantized.float_weight,
    )


@pytest.mark.parametrize(
    ("config", "bits", "pack_options"),
    [
        (make_gptq_config(), 4, {}),
        (make_gptq_config(checkpoint_format="gptq_v2"), 4, {"v2": True}),
        (make_gptq_config(3, gptqmodel_version="4.2.5", format="gptq_v2"), 3, {"v2": True}),
        (make_gptq_config(gptqmodel_version="4.2.5"), 4, {"word_offsets": [0x11111111]}),
        (make_gptq_config(2, gptqmodel_version="7.7.0"), 2, {"word_offsets": [0x55555555]}),
        (make_gptq_config(3, gptqmodel_version="6.0.3"), 3, {"word_offsets": LEGACY_3_BIT_WORD_OFFSETS}),
        (make_gptq_config(3, gptqmodel_version="7.0.0"), 3, {}),
        (
            make_gptq_config(gptqmodel_version="7.3.1", dynamic={".*down": {"bits": 8}}),
            8,
            {"word_offsets": [0x11111111]},
        ),
        (
            make_gptq_config(gptqmodel_version="7.3.2", dynamic={"+:.*down": {"bits": 8}}),
            8,
            {"word_offsets": [0x01010101]},
        ),
        (make_gptq_config(dynamic={"down": {"bits": 8}, "-:mlp": {}}), 4, {}),
        (make_gptq_config(dynamic={".*": {"bits": 8}, ".*down": {"bits": 2}}), 2, {}),
        (make_gptq_config(quant_method="auto-round", packing_format="auto_round:auto_gptq"), 4, {}),
        (
            make_gptq_config(
                quant_method="auto-round", packing_format="auto_round", extra_config={MODULE_NAME: {"bits": 2}}
            ),
            2,
            {"v2": True},
        ),
    ],
)
def test_each_zero_point_convention_imports_exactly(config, bits, pack_options):
    quantized = GroupQuantizedMatrix.generate_random(64, 128, bits)
    quantized.zeros[:4, 0] = torch.tensor([0, 1, 1 << (bits - 1), (1 << bits) - 1])
    assert_imports_exactly(config, quantized.pack_gptq(**pack_options), quantized.float_weight)


def test_symmetric_weights_drop_their_zero_points():
    quantized = GroupQuantizedMatrix.generate_random(32, 256, group_size=128, symmetric=True)
    quantized.scales[::2] *= -1
    layout = assert_imports_exactly(
        make_gptq_config(group_size=128, sym=True), quantized.pack_gptq(), quantized.float_weight
    )
    assert (layout.encoding.zero_type, layout.block_size) == (None, 128)


@pytest.mark.parametrize("group_size", [32, 64, 128])
def test_each_awq_format_imports_exactly(group_size):
    quantized = GroupQuantizedMatrix.generate_random(40, 384, group_size=group_size)
    assert_imports_exactly(make_awq_config("GEMM", group_size), quantized.pack_awq_gemm(), quantized.float_weight)
    assert_imports_exactly(make_awq_config("gemv", group_size), quantized.pack_awq_gemv(), quantized.float_weight)
    assert_imports_exactly(
        make_awq_config("gemv_fast", group_size), quantized.pack_awq_interleaved(), quantized.float_weight
    )
    assert_imports_exactly(
        make_awq_config("gemv", group_size), quantized.pack_awq_interleaved(".scaled_zeros"), quantized.float_weight
    )


@pytest.mark.parametrize(("bits", "group_size"), [(4, 32), (4, -1), (8, 64)])
def test_compressed_tensors_imports_exactly(bits, group_size):
    quantized = GroupQuantizedMatrix.generate_random(21, 100, bits, group_size, shuffled=True)
    assert_imports_exactly(
        make_compressed_tensors_config(bits, group_size), quantized.pack_compressed_tensors(), quantized.float_weight
    )
    unpacked_zeros = {".weight_zero_point": (quantized.zeros - (1 << bits - 1)).to(torch.int8)}
    assert_imports_exactly(
        make_compressed_tensors_config(bits, group_size),
        quantized.pack_compressed_tensors() | unpacked_zeros,
        quantized.float_weight,
    )


def test_fp8_with_partial_blocks_imports_exactly():
    assert_imports_exactly(FP8_CONFIG, *make_fp8_tensors(200, 300))


def test_mxfp4_imports_exactly():
    assert_imports_exactly({"quant_method": "mxfp4"}, *make_mxfp4_tensors(3, 24, 96))


@pytest.mark.parametrize("shape", [(160, 128), (40, 96), (19, 37)])
@pytest.mark.parametrize("double_quant", [False, True])
def test_nf4_error_is_within_codebook_rounding(shape, double_quant):
    tensors, expected = make_nf4_tensors(*shape, double_quant)
    error = ops.dequantize(repack_weight(read_matrix(NF4_CONFIG, tensors))) - expected
    assert error.abs().max() < 0.003 * expected.abs().max()


def test_experts_with_different_schemes_import_exactly():
    matrices = []
    expected = []
    for bits, group_size, symmetric, shuffled in [(4, 32, True, False), (2, 48, False, True), (8, -1, False, False)]:
        quantized = GroupQuantizedMatrix.generate_random(
            32, 192, bits, group_size, symmetric=symmetric, shuffled=shuffled
        )
        matrices.append(read_matrix(make_gptq_config(bits, group_size), quantized.pack_gptq()))
        expected.append(quantized.float_weight)
    assert torch.equal(ops.dequantize(repack_weight(matrices)), torch.stack(expected))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"quant_method": "exl2"}, "exl2"),
        (make_gptq_config(checkpoint_format="marlin"), "marlin"),
        (make_gptq_config(is_marlin_format=True), "Marlin"),
        (make_awq_config("marlin"), "marlin"),
        (make_compressed_tensors_config(input_activations={"num_bits": 8}), "quantized activations"),
        (FP8_CONFIG | {"activation_scheme": "static"}, "static"),
        ({"quant_method": "bitsandbytes", "load_in_8bit": True}, "LLM.int8"),
        (make_gptq_config(8), "down_proj.qweight"),
        (make_gptq_config(group_size=64), "down_proj.scales"),
        (make_gptq_config(group_size=10**30), "group_size"),
        (make_gptq_config(sym=True), "down_proj.qzeros"),
        (make_gptq_config(dynamic={"-:.*down": {}}), "excludes its module"),
        (make_gptq_config(dynamic={"(": {}}), "not a regular expression"),
        (make_gptq_config(dynamic={"((a{999}){999}){999}": {}}), "too large"),
        (make_gptq_config(dynamic={r"(.?|.?.|..?)*(.*)*(.*)*\1\2\3[!?]": {}}), "too long"),
        (make_gptq_config(gptqmodel_version="unknown"), "no version"),
    ],
)
def test_unsupported_config_raises_with_the_cause(config, message):
    with pytest.raises(CheckpointError, match=message):
        read_matrix(config, GroupQuantizedMatrix.generate_random(32, 128).pack_gptq())


@pytest.mark.parametrize("gptqmodel_version", ["1.7.4", "1.9.0", "6.1.0-dev"])
def test_3_bit_gptq_from_faulty_gptqmodel_versions_raises(gptqmodel_version):
    with pytest.raises(CheckpointError, match=r"gptqmodel \d"):
        read_matrix(
            make_gptq_config(3, gptqmodel_version=gptqmodel_version),
            GroupQuantizedMatrix.generate_random(32, 128, 3).pack_gptq(),
        )


@pytest.mark.parametrize(("suffix", "value"), [(".g_idx", 4), (".g_idx", -1), (".scales", float("nan"))])
def test_invalid_tensor_value_raises(suffix, value):
    tensors = GroupQuantizedMatrix.generate_random(32, 128).pack_gptq()
    tensors[suffix][0] = value
    with pytest.raises(CheckpointError, match=suffix):
        read_matrix(make_gptq_config(), tensors)
