"""Python values that a trace would freeze: the cache's length, a tensor's values, and bounds beyond the probe."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from hf_lowbit.kernels.ir import UnsupportedGraphError

from .derived_inputs import PastLengthInput
from .graph_builder import PROBE_TOKENS
from .tracer import Tag, Tracer

_HOST_READS = (Tensor.tolist, Tensor.numpy, Tensor.__array__)
_ADDITIONS = (Tensor.add, Tensor.__add__, Tensor.__radd__, torch.add)
_SUBSCRIPTS = (Tensor.__getitem__, Tensor.__setitem__)
_SPLITS = (Tensor.split, torch.split)


class PastLength(int):
    """The length of the probe's cache. Arithmetic keeps the class, and any other use outside a leaf fails the trace."""

    tracer: Tracer
    is_sum: bool  # of the length and a constant

    @staticmethod
    def create(tracer: Tracer, value: int = 0, is_sum: bool = True) -> "PastLength":
        length = PastLength(value)
        length.tracer = tracer
        length.is_sum = is_sum
        return length

    __hash__ = int.__hash__


def _define_length_method(name: str, keeps_class: bool) -> Callable[..., Any]:
    def call_method(self: PastLength, *args: Any) -> Any:
        result = getattr(int, name)(self, *args)
        if self.tracer.is_suspended or result is NotImplemented:
            return result
        if not keeps_class:
            raise self.tracer.fail("its control flow depends on the length of the cache")
        is_sum = self.is_sum and name in ("__add__", "__radd__") and type(args[0]) is int
        return PastLength.create(self.tracer, result, is_sum)

    return call_method


for _name in ("add", "radd", "sub", "rsub", "mul", "rmul", "floordiv", "mod", "neg"):
    setattr(PastLength, f"__{_name}__", _define_length_method(f"__{_name}__", keeps_class=True))
for _name in ("bool", "eq", "ne", "lt", "le", "gt", "ge", "truediv", "rtruediv", "float", "pow"):
    setattr(PastLength, f"__{_name}__", _define_length_method(f"__{_name}__", keeps_class=False))


def _list_bounds(func: Any, args: Any, kwargs: dict[str, Any]) -> Iterator[tuple[int, Any]]:
    """Yield each bound of a subscript or a split, after its axis."""
    if func in _SPLITS:
        options = dict(zip(("split_size", "dim"), args[1:], strict=False)) | kwargs
        yield options.get("dim", 0), options.get("split_size")
    elif func in _SUBSCRIPTS:
        indices = [index for index in (args[1] if type(args[1]) is tuple else args[1:2]) if index is not None]
        offset = 0
        for axis, index in enumerate(indices):
            if index is Ellipsis:
                offset = args[0].ndim - len(indices)
            elif type(index) is slice:
                yield from ((axis + offset, bound) for bound in (index.start, index.stop))


class HostReadDetector(TorchFunctionMode):
    """Catches the dependencies on data that reach no ATen operation."""

    def __init__(self, tracer: Tracer) -> None:
        super().__init__()
        self._tracer = tracer

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tracer = self._tracer
        result = func(*args, **kwargs or {})
        if tracer.is_suspended:
            return result
        if func in _HOST_READS and not tracer.is_literal(args[0]):
            raise tracer.fail(f"it reads a tensor's values with {func.__name__}")
        for axis, bound in _list_bounds(func, args, kwargs or {}):
            is_clamped = type(bound) is PastLength or (type(bound) is int and abs(bound) > args[0].shape[axis])
            if is_clamped and tracer.is_token_axis(args[0], axis):  # a longer input would be cut there
                raise tracer.fail("it treats its tokens differently after some index")
        if any(type(value) is PastLength for value in (*args, *(kwargs or {}).values())) and isinstance(result, Tensor):
            with tracer.suspend():
                return self._add_past_length(func, args, result)
        return result

    def _add_past_length(self, func: Any, args: Any, result: Tensor) -> Tensor:
        """`result` is for an empty cache. Return it with the length added, if `func` only shifts positions by that."""
        tracer = self._tracer
        offsets = [int(value) if type(value) is PastLength and value.is_sum else None for value in args]
        is_shift = (func is torch.arange and offsets == [0, PROBE_TOKENS]) or (
            func in _ADDITIONS and offsets == [None, 0]
        )
        shifted = result.clone()
        try:
            if not is_shift or result.shape[-1:] != (PROBE_TOKENS,):
                raise UnsupportedGraphError("it computes with the length of the cache")
            tracer.builder.dtype = result.dtype
            length = tracer.get_position_codes(PastLengthInput)
            tracer.set_codes(shifted, tracer.builder.apply("add", tracer.get_codes(result), length))
        except UnsupportedGraphError as error:
            tracer.set_tag(shifted, Tag(reason=str(error)))
        return shifted
