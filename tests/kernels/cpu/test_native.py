"""The kernel cache."""

import importlib
import re
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

import hf_lowbit
from hf_lowbit.kernels.cpu import isa, native

PACKAGE_DIRECTORY = Path(hf_lowbit.__file__).parent
SMALL_KERNEL = "program.interpreter:make_program_kernel"


@pytest.fixture
def load_and_count_compilations(tmp_path, monkeypatch):
    """A function that loads one kernel as a new process would, and returns the number of compilations so far."""
    monkeypatch.setenv("HF_LOWBIT_CACHE", str(tmp_path / "cache"))
    compile_kernel = mock.Mock(wraps=native._compile_kernel)
    monkeypatch.setattr(native, "_compile_kernel", compile_kernel)
    monkeypatch.setattr(native, "_hash_sources", native._hash_sources.__wrapped__)

    def load_kernel():
        assert native._load_for_isa.__wrapped__(SMALL_KERNEL, (), isa.INSTRUCTION_SETS["generic"])
        return compile_kernel.call_count

    return load_kernel


def test_cached_kernel_is_reused_unless_truncated(load_and_count_compilations, tmp_path):
    assert [load_and_count_compilations(), load_and_count_compilations()] == [1, 1]
    (file,) = (tmp_path / "cache").iterdir()
    file.write_bytes(file.read_bytes()[:-40])
    assert [load_and_count_compilations(), load_and_count_compilations()] == [2, 2]


def test_kernel_loads_without_writable_cache(load_and_count_compilations, tmp_path):
    (tmp_path / "cache").touch()
    assert [load_and_count_compilations(), load_and_count_compilations()] == [1, 2]


@pytest.fixture
def source_copy(tmp_path, monkeypatch):
    """A copy of the package, from which the cache computes its digest."""
    directory = tmp_path / "hf_lowbit"
    shutil.copytree(PACKAGE_DIRECTORY, directory, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("_KERNELS_DIRECTORY", "_FORMATS_DIRECTORY"):
        monkeypatch.setattr(native, name, directory / getattr(native, name).relative_to(PACKAGE_DIRECTORY))
    return directory


def append_constant(file):
    file.write_bytes(file.read_bytes() + b"CONSTANT = 1\n")


@pytest.mark.parametrize(("file", "compilations"), [("formats/layout.py", 2), ("kernels/gpu/backend.py", 1)])
def test_only_changes_to_compiled_sources_recompile(load_and_count_compilations, source_copy, file, compilations):
    assert load_and_count_compilations() == 1
    append_constant(source_copy / file)
    assert load_and_count_compilations() == compilations


def test_digest_covers_every_module_that_kernels_import(source_copy):
    pending = set((source_copy / "kernels/cpu").rglob("*.py"))
    visited = set()
    while pending:
        file = pending.pop()
        visited.add(file)
        digest = native._hash_sources.__wrapped__()
        append_constant(file)
        assert native._hash_sources.__wrapped__() != digest, file
        source = re.sub(r"(?m)^from (\.+) import ir$", r"from \1ir import *", file.read_text("utf-8"))
        for dots, name in re.findall(r"^(?:from|import) (\.+|hf_lowbit\.?)([\w.]*)", source, re.M):
            path = (source_copy if "hf_lowbit" in dots else file.parents[len(dots) - 1]).joinpath(*name.split("."))
            pending |= {path / "__init__.py" if path.is_dir() else path.with_suffix(".py")} - visited
    assert source_copy / "formats/layout.py" in visited


def test_every_kernel_name_refers_to_a_factory():
    files = (PACKAGE_DIRECTORY / "kernels/cpu").rglob("*.py")
    names = {name for file in files for name in re.findall(r'"([a-z_.]+):([a-z_]+)"', file.read_text("utf-8"))}
    assert tuple(SMALL_KERNEL.split(":")) in names
    for module_name, factory_name in names:
        assert callable(getattr(importlib.import_module(f".{module_name}", native.__package__), factory_name))


def test_cached_kernels_load_without_numba():
    script = """
import torch
import hf_lowbit
from hf_lowbit.generation import token_stream
weight = hf_lowbit.quantize_tensor(torch.randn(16, 64), "sym_int4")
assert hf_lowbit.linear(torch.randn(1, 64), weight).isfinite().all()
"""
    exec(script, {})  # fills the cache
    subprocess.run([sys.executable, "-c", f"{script}import sys\nassert 'numba' not in sys.modules"], check=True)
