"""Records the ATen operations of one eager call as a graph.

An operation that the IR lacks does not stop the trace: its result is marked, and the trace fails only if an output
depends on it.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from hf_lowbit.kernels.ir import UnsupportedGraphError

from .derived_inputs import DerivedInput, TokenIndexInput
from .graph_builder import PROBE_TOKENS, Codes, GraphBuilder, has_several_tokens
from .rules import find_rule

aten = torch.ops.aten
_ALIASING_OPS = (aten._unsafe_view, aten.unsafe_split, aten.unsafe_split_with_sizes)
_UNINITIALIZED_OPS = (aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided)
_SHAPE_ONLY_OPS = (aten.zeros_like, aten.ones_like, aten.full_like, aten.new_zeros, aten.new_ones, aten.new_full)
_UNINITIALIZED = -1


@dataclass(eq=False)
class Tag:
    """Marks a storage that has no codes. Only a leaf that knows the tag's class can use it."""

    reason: str


@dataclass(eq=False)
class PaddingTag(Tag):
    """A 2-D attention mask of the caller's. A cast keeps this tag."""

    key_mask: int


def _get_key(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata


def _view_like(table: np.ndarray, tensor: Tensor, offset: int) -> Codes:
    return np.ndarray(tensor.shape, np.int64, table, 8 * offset, [8 * stride for stride in tensor.stride()])


def _list_tensors(*values: Any) -> list[Tensor]:
    items = (item for value in values for item in (value if isinstance(value, list | tuple) else (value,)))
    return [item for item in items if isinstance(item, Tensor)]


def _view_as_real(tensor: Tensor) -> Tensor:
    """The codes of a complex tensor have a last axis for the real and the imaginary part."""
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def _count_elements(tensor: Tensor) -> int:
    return tensor.untyped_storage().nbytes() // tensor.itemsize


class Tracer(TorchDispatchMode):
    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.builder = GraphBuilder(device)
        self.is_suspended = False  # inside a leaf
        self.failure: UnsupportedGraphError | None = None  # kept, because the traced code may catch exceptions
        self.external_tensors: dict[int, Tensor] = {}  # by storage: the module's tensors that the graph reads
        self.derived_inputs: list[DerivedInput] = []  # in the order of the graph's inputs after the arguments
        self.input_ids: Tensor | None = None  # the probe's argument
        self._position_codes: dict[type, Codes] = {}
        self._arguments: set[int] = set()
        self._tables: dict[int, np.ndarray] = {}  # the code of each element of a storage
        self._tags: dict[int, Tag] = {}
        self._casts: dict[int, Tensor] = {}  # the module's tensor of which a storage is a float copy
        self._owned: dict[int, Tensor] = {}  # storages that the call allocated. Keeping them keeps their keys unique

    def fail(self, reason: str) -> UnsupportedGraphError:
        self.failure = self.failure or UnsupportedGraphError(reason)
        return self.failure

    @contextmanager
    def suspend(self) -> Iterator[None]:
        was_suspended = self.is_suspended
        self.is_suspended = True
        try:
            yield
        finally:
            self.is_suspended = was_suspended

    def get_tag(self, tensor: Any) -> Tag | None:
        return self._tags.get(_get_key(tensor)) if isinstance(tensor, Tensor) else None

    def set_tag(self, tensor: Tensor, tag: Tag) -> None:
        self._owned[_get_key(tensor)] = tensor
        self._tags[_get_key(tensor)] = tag

    def protect_argument(self, tensor: Tensor) -> None:
        self._arguments.add(_get_key(tensor))

    def is_literal(self, tensor: Tensor) -> bool:
        """Whether the call computed `tensor` from Python numbers alone."""
        key = _get_key(tensor)
        return key in self._owned and key not in self._tables and key not in self._tags and key not in self._casts

    def is_token_axis(self, tensor: Tensor, axis: int) -> bool:
        """Whether the size of `axis` may depend on the number of tokens or sequences."""
        key = _get_key(tensor)
        if key in self._tags:
            return tensor.shape[axis] == PROBE_TOKENS
        if key not in self._tables or not tensor.numel():
            return False
        real = _view_as_real(tensor)
        return has_several_tokens(_view_like(self._tables[key], real, int(real.storage_offset())), axis % tensor.ndim)

    def find_module_tensor(self, tensor: Tensor) -> Tensor | None:
        """Return the view of a parameter or buffer that `tensor` is, or that it is a float cast of."""
        key = _get_key(tensor)
        if key in self._casts and key not in self._tables and key not in self._tags:
            source = self._casts[key]
            return source.as_strided(tensor.shape, tensor.stride(), source.storage_offset() + tensor.storage_offset())
        if key in self._owned:
            return None
        self.external_tensors[key] = tensor
        return tensor.detach()

    def get_position_codes(self, input_type: type[DerivedInput]) -> Codes:
        """Return the codes [PROBE_TOKENS] of a derived input that all sequences share."""
        if input_type not in self._position_codes:
            self.derived_inputs.append(input_type())
            self._position_codes[input_type] = self.builder.add_shared_input(torch.int64)
        return self._position_codes[input_type]

    def get_codes(self, value: Tensor | float) -> Codes:
        if not isinstance(value, Tensor):
            return self.builder.add_number(value)
        key = _get_key(value)
        value = _view_as_real(value)
        if key in self._tags:
            raise UnsupportedGraphError(self._tags[key].reason)
        if not value.numel():
            return np.empty(value.shape, np.int64)
        if key in self._tables:
            codes = _view_like(self._tables[key], value, int(value.storage_offset()))
            if self._tables[key].min() == _UNINITIALIZED and codes.min() == _UNINITIALIZED:
                raise UnsupportedGraphError("it reads memory that no traced operation wrote")
            return codes
        source = self.find_module_tensor(value)
        if source is None:
            first = value.reshape(-1)[0]
            if bool((value == first).all()):
                return np.broadcast_to(self.builder.add_number(first.item()), value.shape)
            source = value.to(self.builder.graph.device, copy=True, memory_format=torch.contiguous_format)
        extent = 1 + sum((size - 1) * stride for size, stride in zip(source.shape, source.stride(), strict=True))
        return _view_like(self.builder.add_constant(source.as_strided((extent,), (1,))), source, 0)

    def set_codes(self, tensor: Tensor, codes: Codes) -> None:
        key = _get_key(tensor)
        tensor = _view_as_real(tensor)
        self._owned.setdefault(key, tensor)
        if tensor.numel():
            if key not in self._tables:
                self._tables[key] = np.full(_count_elements(tensor), _UNINITIALIZED, np.int64)
            _view_like(self._tables[key], tensor, int(tensor.storage_offset()))[...] = codes

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.is_suspended:
            return func(*args, **kwargs)
        if torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), "CompositeImplicitAutograd"):
            with self:  # operations on inference tensors arrive whole
                return func.decompose(*args, **kwargs)
        if subclasses := [tensor_type for tensor_type in types if tensor_type is not Tensor]:
            raise self.fail(f"{func} is applied to a {subclasses[0].__name__}")
        packet = func.overloadpacket
        if packet is aten.lift_fresh:
            self._owned[_get_key(args[0])] = args[0]
        if func.is_view or packet in _ALIASING_OPS:
            if func is aten.view.dtype:
                raise self.fail("it reinterprets the bytes of a tensor")
            return func(*args, **kwargs)
        with self.suspend():
            return self._record_operation(func, args, kwargs)

    def _record_operation(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        packet = func.overloadpacket
        tensors = [tensor for tensor in _list_tensors(*args, *kwargs.values()) if tensor.numel()]
        is_literal = packet in _SHAPE_ONLY_OPS or packet in _UNINITIALIZED_OPS or all(map(self.is_literal, tensors))
        is_literal = is_literal and torch.Tag.nondeterministic_seeded not in func.tags
        if func._schema.is_mutable:
            return self._record_write(func, args, kwargs, is_literal)
        is_read = torch.Tag.data_dependent_output in func.tags or packet is aten.is_nonzero
        is_shaped_by_data = torch.Tag.dynamic_output_shape in func.tags and (
            packet is not aten.index or any(index is not None and index.dtype == torch.bool for index in args[1])
        )
        if (is_read or is_shaped_by_data) and not is_literal:
            raise self.fail(f"{func} makes its control flow depend on a tensor's values")
        result = func(*args, **kwargs)
        results = _list_tensors(result)
        self._owned.update({_get_key(tensor): tensor for tensor in results})
        if packet in _UNINITIALIZED_OPS:
            self._tables[_get_key(result)] = np.full(max(1, _count_elements(result)), _UNINITIALIZED, np.int64)
        elif packet is aten.arange and len(result) == PROBE_TOKENS:
            if result.tolist() == list(range(PROBE_TOKENS)):
                self.set_codes(result, self.get_position_codes(TokenIndexInput))
            else:
                self.set_tag(result, Tag(reason="it computes positions from the number of tokens"))
        elif not is_literal and not (packet is aten._to_copy and self._record_cast(args[0], result)):
            self._apply_rule(func, args, kwargs, results)
        return result

    def _record_cast(self, source: Tensor, result: Tensor) -> bool:
        if isinstance(tag := self.get_tag(source), PaddingTag):
            self.set_tag(result, tag)
            return True
        is_widening = source.is_floating_point() and result.is_floating_point() and result.itemsize >= source.itemsize
        is_matrix = source.ndim > 1 and source.is_floating_point() and result.is_floating_point()
        if (is_widening or is_matrix) and source.is_contiguous() and result.is_contiguous():
            original = self.find_module_tensor(source)
            if original is not None and result.device == source.device:
                self._casts[_get_key(result)] = original
                return True
        return False

    def _apply_rule(self, func: Any, args: Any, kwargs: dict[str, Any], results: list[Tensor]) -> None:
        try:
            all_codes = self._evaluate_rule(func, args, kwargs, results)
        except UnsupportedGraphError as error:
            for tensor in results:
                self.set_tag(tensor, Tag(reason=str(error)))
        else:
            for tensor, codes in zip(results, all_codes, strict=False):
                self.set_codes(tensor, codes)
            for tensor in results[len(all_codes) :]:
                self.set_tag(tensor, Tag(reason=f"it reads an auxiliary result of {func}"))

    def _evaluate_rule(self, func: Any, args: Any, kwargs: dict[str, Any], results: list[Tensor]) -> list[Codes]:
        tensors = _list_tensors(*args, *kwargs.values())
        for tensor in tensors:
            if (tag := self.get_tag(tensor)) is not None:
                raise UnsupportedGraphError(tag.reason)
        if not results or not results[0].numel():
            return []
        self.builder.dtype = results[0].dtype.to_real()
        is_complex = any(tensor.is_complex() for tensor in (*tensors, *results))
        try:
            codes = find_rule(func, is_complex)(self, results, *args, **kwargs)
        except UnsupportedGraphError as error:
            raise UnsupportedGraphError(f"{func}: {error}") from None
        return codes if isinstance(codes, list) else [codes]

    def _record_write(self, func: Any, args: Any, kwargs: dict[str, Any], is_literal: bool) -> Any:
        target = args[0] if func._schema.name.endswith("_") and "out" not in kwargs else None
        if not isinstance(target, Tensor) or torch.Tag.inplace_view in func.tags:
            if func.overloadpacket in (aten.unsqueeze_, aten.squeeze_, aten.transpose_, aten.t_):
                return func(*args, **kwargs)
            raise self.fail(f"{func} is not supported")
        key = _get_key(target)
        if key not in self._owned or key in self._arguments:
            raise self.fail(f"{func} changes a parameter, a buffer or an argument in place")
        if not is_literal and target.numel():
            try:
                if key not in self._tables and key not in self._tags:
                    whole = target.as_strided((_count_elements(target),), (1,), 0)
                    self.set_codes(whole, self.get_codes(whole))
                self.set_codes(target, self._evaluate_rule(func, args, kwargs, [target])[0].copy())
            except UnsupportedGraphError as error:
                self.set_tag(target, Tag(reason=str(error)))
        return func(*args, **kwargs)
