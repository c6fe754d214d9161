"""The kernel cache: compiles a kernel on first use, stores its object code, and loads it without importing Numba."""

import contextlib
import hashlib
import importlib
import inspect
import os
import threading
import uuid
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite
import platformdirs
from llvmlite import binding

from hf_lowbit.formats import Layout

from .isa import get_current_isa
from .isa.generic import InstructionSet

_KERNELS_DIRECTORY = Path(__file__).parents[1]
_FORMATS_DIRECTORY = Path(inspect.getfile(Layout)).parent
_lock = threading.RLock()
if hasattr(os, "register_at_fork"):  # a child must not inherit a compilation in progress
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def get_cache_directory() -> Path:
    return Path(os.environ.get("HF_LOWBIT_CACHE") or platformdirs.user_cache_dir("hf-lowbit"))


def create_target_machine(isa: InstructionSet, triple: str | None = None) -> Any:
    """Enable only the features of `isa`, so that the code runs on every CPU that has them."""
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    triple = triple or binding.get_process_triple()
    cpu = "x86-64" if triple.startswith("x86_64") else ""
    features = ",".join(f"+{name}" for name in isa.target_features)
    return binding.Target.from_triple(triple).create_target_machine(cpu=cpu, features=features, opt=2, jit=True)


@cache
def _get_engine() -> Any:
    return binding.create_mcjit_compiler(binding.parse_assembly(""), create_target_machine(get_current_isa()))


@cache
def _hash_sources() -> str:
    """Hash every module that a CPU kernel can take code or constants from."""
    files = [*_KERNELS_DIRECTORY.glob("*.py"), *_KERNELS_DIRECTORY.glob("cpu/**/*.py")]
    files = sorted(files) + sorted(_FORMATS_DIRECTORY.rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


def _compile_kernel(name: str, constants: tuple[Any, ...], symbol: str, isa: InstructionSet) -> bytes:
    lowering = importlib.import_module(".compiler.lowering", __package__)
    module_name, _, factory_name = name.partition(":")
    factory = getattr(importlib.import_module(f".{module_name}", __package__), factory_name)
    llvm_module = lowering.lower_entry_point(factory, constants, symbol, isa)
    return lowering.emit_object_code(llvm_module, create_target_machine(isa))


def _read_cache_file(file: Path) -> bytes | None:
    """Return the object code in `file`, or None if the file is missing or its checksum is wrong."""
    with contextlib.suppress(OSError):
        stored = file.read_bytes()
        if hashlib.sha256(stored[32:]).digest() == stored[:32]:
            return stored[32:]
    return None


def _write_cache_file(file: Path, object_code: bytes) -> None:
    """The rename is atomic, so processes need no lock. If the cache is not writable, each process compiles again."""
    with contextlib.suppress(OSError):
        file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        temporary_file = file.with_suffix(f".{uuid.uuid4().hex}")
        temporary_file.write_bytes(hashlib.sha256(object_code).digest() + object_code)
        temporary_file.replace(file)


@cache
def _load_for_isa(name: str, constants: tuple[Any, ...], isa: InstructionSet) -> int:
    identity = (
        name,
        constants,
        isa.name,
        isa.target_features,
        binding.get_process_triple(),
        llvmlite.__version__,
        _hash_sources(),
    )
    symbol = "lowbit_" + hashlib.sha256(repr(identity).encode()).hexdigest()[:32]
    file = get_cache_directory() / f"{symbol}.o"
    object_code = _read_cache_file(file)
    if object_code is None:
        object_code = _compile_kernel(name, constants, symbol, isa)
        _write_cache_file(file, object_code)
    _get_engine().add_object_file(binding.ObjectFileRef.from_data(object_code))
    _get_engine().finalize_object()
    return _get_engine().get_function_address(symbol)


@cache
def load_kernel(name: str, *constants: Any) -> int:
    """Return the address of the kernel that `factory(*constants)` builds. `name` is `module:factory`, in this package.

    `constants` must be hashable and distinguishable by `repr`, which is part of the cache key.
    """
    with _lock:
        return _load_for_isa(name, constants, get_current_isa())
