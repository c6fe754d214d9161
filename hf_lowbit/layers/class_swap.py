"""The only code that changes the class of a module at run time.

A mixin makes a module an instance of a subclass with the same name. Unlike a replaced `forward` attribute, a class
has no reference to the instance, so copies, pickles and replicas each operate on their own state.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, wraps
from types import FunctionType, MethodType
from typing import Any

from torch import nn


class Mixin(nn.Module):
    """Methods that override those of a module, and call them through `super()`."""

    def unpatch(self) -> None:
        """Called before the mixins are removed. An override drops its own state and calls `super().unpatch()`."""

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _allocate_module, (get_original_class(self), _get_mixins(self)), self.__getstate__()


def copy_module_as(module: nn.Module, cls: type) -> Any:
    """Return a module of class `cls` that shares the attributes, tensors, children and hooks of `module`."""
    shallow_copy: Any = object.__new__(cls)
    vars(shallow_copy).update(vars(module), _parameters=dict(module._parameters))
    return shallow_copy


def replace_module_in_place(module: nn.Module, replacement: nn.Module) -> None:
    """Give `module` the class and the state of `replacement`, in place, so that references to it stay valid."""
    old_forward = type(module).forward
    state = dict(vars(replacement))
    object.__setattr__(module, "__class__", type(replacement))
    object.__setattr__(module, "__dict__", state)
    _rebind_forward(module, old_forward)
    if hasattr(type(module), "claim_parameters"):
        module.claim_parameters()  # type: ignore[operator]


@contextmanager
def replace_module_temporarily(module: nn.Module, replacement: nn.Module) -> Iterator[None]:
    """Apply `replace_module_in_place` for the duration of the block."""
    original = copy_module_as(module, type(module))
    replace_module_in_place(module, replacement)
    try:
        yield
    finally:
        replace_module_in_place(module, original)


def make_quantized_subclass(float_class: type, quantized_class: type, overrides_float: bool = False) -> type:
    """Return a subclass of both classes, whose instances can be copied and pickled.

    The methods of `float_class` take precedence, unless `overrides_float` is set.
    """
    bases = (quantized_class, float_class) if overrides_float else (float_class, quantized_class)
    return _make_class(f"LowBit{float_class.__name__}", bases)


@cache
def _make_class(name: str, bases: tuple[type, ...]) -> type:
    def reduce_layer(layer: Any, protocol: int) -> tuple[Any, ...]:
        return _allocate_layer, (name, bases), layer.__getstate__()

    return type(name, bases, {"__module__": __name__, "__reduce_ex__": reduce_layer})


def _allocate_layer(name: str, bases: tuple[type, ...]) -> Any:
    return object.__new__(_make_class(name, bases))


def get_original_class(module: nn.Module) -> type:
    return vars(type(module)).get("_lowbit_base", type(module))


def add_mixin(module: nn.Module, mixin: type[Mixin], **state: Any) -> None:
    """Override the methods of `module` with those of `mixin`, and set the plain attributes in `state`."""
    vars(module).update(state)
    if not isinstance(module, mixin):
        _set_class(module, _make_mixin_class(get_original_class(module), (mixin, *_get_mixins(module))))


def remove_mixins(module: nn.Module) -> None:
    if isinstance(module, Mixin):
        module.unpatch()
        _set_class(module, get_original_class(module))


def remove_mixin(module: nn.Module, mixin: type[Mixin]) -> None:
    """Remove one mixin that has no state."""
    if mixin in _get_mixins(module):
        others = tuple(other for other in _get_mixins(module) if other is not mixin)
        _set_class(
            module, _make_mixin_class(get_original_class(module), others) if others else get_original_class(module)
        )


def _get_mixins(module: nn.Module) -> tuple[type, ...]:
    return vars(type(module)).get("_lowbit_mixins", ())


@cache
def _make_mixin_class(base: type, mixins: tuple[type, ...]) -> type:
    # Transformers finds modules by their class's name, and reads these methods' signatures to choose arguments.
    namespace = {name: getattr(base, name) for name in ("__module__", "__qualname__", "__doc__")}
    mixin_class = type(base.__name__, (*mixins, base), namespace | {"_lowbit_base": base, "_lowbit_mixins": mixins})
    for name in ("forward", "prepare_inputs_for_generation"):
        if hasattr(base, name) and getattr(mixin_class, name) is not getattr(base, name):
            setattr(
                mixin_class, name, wraps(getattr(base, name), updated=())(_copy_function(getattr(mixin_class, name)))
            )
    return mixin_class


def _copy_function(function: Any) -> FunctionType:
    copy = FunctionType(function.__code__, function.__globals__, None, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def _allocate_module(base: type, mixins: tuple[type, ...]) -> Any:
    return object.__new__(_make_mixin_class(base, mixins))


def _set_class(module: nn.Module, cls: type) -> None:
    old_forward = type(module).forward
    module.__class__ = cls
    _rebind_forward(module, old_forward)


def _rebind_forward(module: nn.Module, old_forward: Any) -> None:
    """The hooks of Accelerate and Diffusers keep the bound `forward` of the class that they were added to."""
    hook_references = getattr(vars(module).get("_diffusers_hook"), "_fn_refs", ())
    for namespace in map(vars, (module, *hook_references)):
        for name in ("forward", "_old_forward", "original_forward"):
            if getattr(namespace.get(name), "__func__", None) is old_forward:
                namespace[name] = MethodType(type(module).forward, module)
