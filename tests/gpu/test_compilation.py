"""Every kernel compiles for every supported GPU. No GPU is needed."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

# Shared memory per program, in KB, on the smallest GPU that gets the same launches.
SHARED_KB = {
    "sm_70": 64,
    "sm_75": 64,
    "sm_80": 99,
    "sm_89": 99,
    "sm_90": 227,
    "sm_100": 227,
    "sm_120": 99,
    "gfx942": 64,
}
AMPERE_AND_NEWER = ("sm_80", "sm_89", "sm_90", "sm_100", "sm_120")
INT8_KERNELS = {"quantize_input", "unpack_int8", "scale_sums"}
PORTABLE_KERNELS = {
    "gemv", "input_transform", "gemm", "reduce_splits", "dequantize", "rowwise", "append_kv", "attention",
    "merge_splits", "convolution", "linear_recurrence", "dense_gemv", "generated",
}  # fmt: skip


def compile_and_validate(suite, *targets):
    command = [sys.executable, "-m", "tests.gpu.compile_kernels", suite, *targets]
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    result = subprocess.run(command, cwd=Path(__file__).parents[2], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-4000:]
    reports = [json.loads(line) for line in result.stdout.splitlines()]
    for report in reports:
        target = report["target"]
        has_dot = report["kernel"] in ("gemm_kernel", "hopper_gemm_kernel", "attention_kernel")
        assert report["shared_bytes"] <= SHARED_KB[target] << 10, report
        if has_dot and suite == "kernels" and target not in ("sm_70", "sm_75"):
            assert report["uses_tensor_cores"], report
        if report["kernel"] == "small_batch_gemm_kernel":  # it is written per thread
            assert report["layouts"] == ["sizePerThread = [1]"], report
        if target in AMPERE_AND_NEWER:
            assert report["spilled_bytes"] == 0, report
        if target == "sm_90" and report["kernel"] in ("gemm_kernel", "attention_kernel", "gemv_kernel"):
            assert report["has_vector_loads"], report
    return {(report["target"], report["kernel"].removesuffix("_kernel")) for report in reports}


def test_every_kernel_compiles_for_every_target():
    expected = {(target, kernel) for target in SHARED_KB for kernel in PORTABLE_KERNELS}
    expected |= {(target, "small_batch_gemm") for target in AMPERE_AND_NEWER}
    expected |= {(target, kernel) for target in AMPERE_AND_NEWER if target != "sm_100" for kernel in INT8_KERNELS}
    expected |= {("sm_90", "hopper_gemm")}
    assert compile_and_validate("kernels", *SHARED_KB) == expected


@pytest.mark.slow
@pytest.mark.parametrize("target", SHARED_KB)
def test_kernel_variants_compile(target):
    assert (target, "attention") in compile_and_validate("variants", target)
