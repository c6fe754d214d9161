"""Compilation for other CPUs and operating systems, and the selection of an instruction set."""

import platform
import shutil
import subprocess
import sys

import pytest
from llvmlite import binding

from hf_lowbit.formats import Layout
from hf_lowbit.kernels.cpu import isa, native
from hf_lowbit.kernels.cpu.compiler import lowering
from hf_lowbit.kernels.cpu.matmul.arguments import MatmulSpecialization
from hf_lowbit.kernels.cpu.matmul.microkernel import make_matmul_microkernel
from tests.support.weights import ENCODINGS

MATMUL_SCRIPT = """
import torch
from hf_lowbit.kernels import reference
from hf_lowbit.kernels.cpu import backend
from tests.support.weights import EQUALIZED_LAYOUT_FIELDS, make_random_weight, compute_relative_error
weight, x = make_random_weight(70, 200, **EQUALIZED_LAYOUT_FIELDS), torch.randn(30, 200).half()
assert compute_relative_error(backend.linear(x, weight, None), reference.linear(x, weight, None)) < 0.015
print(backend.NAME)
"""


@pytest.mark.parametrize(
    ("isa_name", "triple"),
    [
        ("neon_dot", "aarch64-unknown-linux-gnu"),
        ("neon_dot", "arm64-apple-macosx"),
        ("avx2", "x86_64-pc-windows-msvc"),
        ("zen4", "x86_64-unknown-linux-gnu"),
    ],
)
def test_instruction_set_cross_compiles(isa_name, triple):
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    spec = MatmulSpecialization.from_layout(Layout(16, 64, ENCODINGS["table4"], inputs="row"))
    module = lowering.lower_entry_point(make_matmul_microkernel, (spec,), "kernel", isa.INSTRUCTION_SETS[isa_name])
    machine = native.create_target_machine(isa.INSTRUCTION_SETS[isa_name], triple)
    assert lowering.emit_object_code(module, machine)
    assert {"neon_dot": "sdot", "avx2": "vpmaddubsw", "zen4": "vpdpbusd"}[isa_name] in machine.emit_assembly(module)


def test_unknown_instruction_set_raises(monkeypatch):
    monkeypatch.setenv("HF_LOWBIT_ISA", "mmx")
    with pytest.raises(ValueError, match=r"'mmx'.*generic"):
        isa.get_current_isa.__wrapped__()


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("qemu-x86_64") or platform.machine() != "x86_64", reason="needs qemu-user")
@pytest.mark.parametrize(("cpu", "isa_name"), [("IvyBridge", "generic"), ("Haswell", "avx2")])
def test_old_cpu_selects_supported_instruction_set(cpu, isa_name):
    command = ["qemu-x86_64", "-cpu", cpu, sys.executable, "-c", MATMUL_SCRIPT]
    assert isa_name in subprocess.run(command, capture_output=True, text=True, check=True).stdout
