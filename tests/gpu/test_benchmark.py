import json

import pytest

from benchmarks.gpu import __main__ as benchmark
from benchmarks.gpu import matmul

SMALL_RUN = ["--shrink", "16", "--layers", "2", "--tokens", "2", "--new-tokens", "2", "--repeats", "1"]


def run_benchmark(suite, device, capsys):
    status = benchmark.main([suite, *SMALL_RUN, "--device", device.type, "--contenders", "bf16", "hf-lowbit"])
    return status, [json.loads(line) for line in capsys.readouterr().out.splitlines()[1:-1]]


@pytest.mark.parametrize("suite", [suite for suite in benchmark.SUITES if suite != "candidates"])
def test_suite_compares_every_case_with_bf16(device, capsys, suite):
    status, results = run_benchmark(suite, device, capsys)
    assert status == 0 and not any("failed" in result for result in results), results
    bf16_cases = [result["case"] for result in results if result["contender"] == "bf16"]
    assert bf16_cases and [result["case"] for result in results if "speedup over bf16" in result] == bf16_cases


def test_wrong_kernel_fails_the_run(device, capsys, monkeypatch):
    linear_many = matmul.ops.linear_many
    monkeypatch.setattr(matmul.ops, "linear_many", lambda *a, **k: [y.roll(1) for y in linear_many(*a, **k)])
    status, results = run_benchmark("matmul", device, capsys)
    assert status == 1 and "relative error" in results[-1]["failed"]
