"""Compiles Numba functions to one self-contained object file, for any instruction set.

Numba infers types and lowers the code, but its JIT targets only the host, and reading its cache imports all of Numba.
So this module collects the lowered IR, and links and optimizes it itself. Kernels use addresses instead of arrays,
and raise no exceptions.
"""

import inspect
from collections.abc import Callable
from contextvars import ContextVar
from functools import cache
from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils, codegen, compiler, registry
from numba.core.compiler_lock import global_compiler_lock
from numba.core.runtime import rtsys
from numba.extending import intrinsic

from ..isa.generic import InstructionSet
from .llvm_builder import I64, Builder, Value

target_isa: ContextVar[InstructionSet] = ContextVar("target")  # the instruction set being compiled for
_CONTEXT = registry.cpu_target.target_context


class _IrCollector(codegen.AOTCodeLibrary):
    """A Numba library that only collects IR: its own, and that of every function it calls."""

    def __init__(self) -> None:
        super().__init__(_CONTEXT.codegen(), "hf_lowbit")
        self.sources: dict[str, None] = {}

    def add_ir_module(self, module: ir.Module) -> None:
        self.sources[cgutils.normalize_ir_text(str(module))] = None

    def add_linking_library(self, library: Any) -> None:
        if isinstance(library, _IrCollector):
            self.sources |= library.sources
        elif library is not rtsys.library:  # a builtin that Numba implements in Python
            self.sources[str(library._get_module_for_linking())] = None


@cache
def _lower_function(function: Callable[..., Any], arguments: tuple[Any, ...], isa: InstructionSet, inline: bool) -> Any:
    flags = compiler.Flags()
    flags.no_compile = True
    flags.no_cpython_wrapper = True
    flags.no_cfunc_wrapper = True
    flags.no_rewrites = True
    flags.error_model = "numpy"
    flags.forceinline = inline
    typing_context = registry.cpu_target.typing_context
    return compiler.compile_extra(
        typing_context, _CONTEXT, function, arguments, None, flags, {}, library=_IrCollector()
    )


def _emit_lowered_call(builder: Builder, lowered: Any, values: list[Value]) -> Value:
    callee = _CONTEXT.declare_function(builder.module, lowered.fndesc)
    signature = lowered.signature
    return _CONTEXT.call_conv.call_function(builder, callee, signature.return_type, signature.args, values)[1]


def make_variadic_intrinsic(resolve_signature: Callable[..., tuple[Any, Callable[..., Value]]]) -> Any:
    """Make an intrinsic from `resolve_signature(*types) -> (result_type, emit_body(context, builder, *values))`."""

    @intrinsic
    def type_call(_: Any, *arguments: Any) -> Any:
        result_type, emit_body = resolve_signature(*arguments)

        def lower_call(context: Any, builder: Builder, signature: Any, values: list[Value]) -> Value:
            value = emit_body(context, builder, *cgutils.unpack_tuple(builder, values[0]))
            return context.get_dummy_value() if value is None else value

        return result_type(types.StarArgTuple.from_types(arguments)), lower_call

    return type_call


def subroutine(function: Callable[..., Any], inline: bool = False) -> Any:
    """Decorator that makes `function` callable from kernels. It is compiled for each set of argument types."""

    def resolve_signature(*argument_types: Any) -> tuple[Any, Callable[..., Value]]:
        arguments = tuple(map(types.unliteral, argument_types))

        def emit_body(context: Any, builder: Builder, *values: Value) -> Value:
            lowered = _lower_function(function, arguments, target_isa.get(), inline)
            context.active_code_library.add_linking_library(lowered.library)
            return _emit_lowered_call(builder, lowered, list(values))

        return _lower_function(function, arguments, target_isa.get(), inline).signature.return_type, emit_body

    return make_variadic_intrinsic(resolve_signature)


def inline(function: Callable[..., Any]) -> Any:
    """Decorator for a `subroutine` that is always inlined."""
    return subroutine(function, inline=True)


def lower_entry_point(
    factory: Callable[..., Callable[..., None]], constants: tuple[Any, ...], symbol: str, isa: InstructionSet
) -> Any:
    """Return an LLVM module that exports `factory(*constants)` as `symbol`, a C function of 64-bit integers."""
    with global_compiler_lock:
        token = target_isa.set(isa)
        try:
            function = factory(*constants)
            parameter_count = len(inspect.signature(function).parameters)
            lowered = _lower_function(function, (types.int64,) * parameter_count, isa, True)
        finally:
            target_isa.reset(token)
        wrapper = ir.Module()
        entry = ir.Function(wrapper, ir.FunctionType(ir.VoidType(), [I64] * parameter_count), symbol)
        builder = ir.IRBuilder(entry.append_basic_block())
        _emit_lowered_call(builder, lowered, list(entry.args))
        builder.ret_void()
        # Callers first: the linker drops a builtin that nothing uses yet.
        linked, *dependencies = map(binding.parse_assembly, (str(wrapper), *reversed(lowered.library.sources)))
        for dependency in dependencies:
            dependency.triple = linked.triple
            dependency.data_layout = linked.data_layout
            linked.link_in(dependency)
    for value in (*linked.functions, *linked.global_variables):
        if not value.is_declaration and value.name != symbol and not value.name.startswith("llvm."):
            value.linkage = "internal"
    return linked


def emit_object_code(module: Any, machine: Any) -> bytes:
    """Optimize `module` and return its object code. Kernels are vectorized and unrolled by their source alone."""
    with global_compiler_lock:
        module.triple = machine.triple
        module.data_layout = str(machine.target_data)
        options = binding.create_pipeline_tuning_options(speed_level=2)
        options.loop_vectorization = False
        options.slp_vectorization = False
        options.loop_unrolling = False
        passes = binding.create_pass_builder(machine, options)
        passes.getModulePassManager().run(module, passes)
        return machine.emit_object(module)
