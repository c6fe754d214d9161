"""The tensor subclass of a quantized layer's `weight`: the float weight's shape, dtype and values, over packed bytes.

A view shares the storage, and has its own sizes, strides and offset. An operation dequantizes only the rows that its
operands cover, and a write requantizes only the rows that it changes.
"""

import copy
import math
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from hf_lowbit import quantization
from hf_lowbit.quantization.row_update import resize_rows

from .class_swap import replace_module_in_place
from .packed_operations import PACKED_OPERATIONS
from .weight_storage import PackedStorage, WeightStorage
from .weight_update import WeightWriteError

aten = torch.ops.aten

_ASSIGNMENTS = {aten.copy_, aten.index_put_, aten._index_put_impl_, aten.index_copy_, aten.fill_, aten.index_fill_}
# `data_ptr()` identifies tied weights. With this bit set no kernel can read it, and mistake the bytes for floats.
_UNMAPPED_ADDRESS_BIT = 1 << 62


class QuantizedTensor(Tensor):
    """A float tensor whose values come from `weight_storage`."""

    weight_storage: Any

    @staticmethod
    def __new__(cls: Any, weight_storage: WeightStorage, view: Tensor | None = None) -> Any:
        """`view` has the sizes, strides and offset. By default the tensor covers the whole storage."""
        geometry = (weight_storage.shape,) if view is None else (view.shape, view.stride(), view.storage_offset())
        with torch.inference_mode(False):  # a view in inference mode must have the version counter of its base
            tensor = cast(Any, Tensor)._make_wrapper_subclass(
                cls, *geometry, dtype=weight_storage.dtype, device=weight_storage.device
            )
        tensor.weight_storage = weight_storage
        return tensor

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return f"quantized {read_values(self)!r}"

    def __deepcopy__(self, memo: Any) -> Tensor:
        if not _is_packed_parameter(self):
            return self.clone()
        return make_parameter(copy.deepcopy(self.weight_storage, memo))

    def __reduce_ex__(self, protocol: Any) -> Any:
        if not _is_packed_parameter(self):
            return self.clone().__reduce_ex__(protocol)
        return make_parameter, (self.weight_storage,)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            if func in _METHODS and isinstance(args[0], QuantizedTensor):
                return _METHODS[func](*args, **kwargs)
            if func == _SET_DATA:  # of a float tensor, to quantized values
                return func(args[0], args[1].clone())
            if func in PACKED_OPERATIONS and len(args) > 1 and not _needs_weight_gradient(args):
                result = PACKED_OPERATIONS[func](*args, **kwargs)
                if result is not None:
                    return result
            return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        # Inference mode passes composite ops, such as `reshape`, which may or may not return a view.
        if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        tensor = args[0] if args else None
        if isinstance(tensor, QuantizedTensor):
            if func.is_view and func is not aten.view.dtype:
                tensor.weight_storage.prepare_read()
                whole = torch.empty(tensor.weight_storage.shape, dtype=tensor.dtype, device="meta")
                views = func(_apply_geometry(whole, tensor, range(len(whole))), *args[1:], **kwargs)
                return tree_map_only(Tensor, lambda view: QuantizedTensor(tensor.weight_storage, view), views)
            if func is aten._to_copy.default and (result := _copy_lazily(tensor, **kwargs)) is not None:
                return result
        targets = [
            value
            for index, argument in enumerate(func._schema.arguments)
            if argument.alias_info is not None and argument.alias_info.is_write
            for value in tree_leaves(args[index] if index < len(args) else kwargs.get(argument.name))
        ]
        if any(isinstance(target, QuantizedTensor) for target in targets):
            return _run_write(func, args, kwargs, targets)
        args, kwargs = tree_map_only(QuantizedTensor, read_values, (args, kwargs))
        return func(*args, **kwargs)


def make_parameter(storage: WeightStorage) -> Any:
    """Return a frozen `nn.Parameter` over `storage`."""
    parameter = QuantizedTensor(storage)
    vars(parameter).update(_is_param=True, _is_hf_initialized=True)  # the second keeps Transformers' initializers off
    return parameter


def read_values(tensor: QuantizedTensor, dtype: torch.dtype | None = None) -> Tensor:
    """Return the dequantized values as a plain tensor."""
    window = _get_window(tensor)
    return _apply_geometry(tensor.weight_storage.read_window(window, dtype or tensor.dtype), tensor, window)


def get_packed_storage(tensor: Any) -> PackedStorage | None:
    """Return the storage of `tensor` if it is a whole packed weight, else None."""
    storage = getattr(tensor, "weight_storage", None)
    if not isinstance(storage, PackedStorage) or storage.float_values is not None:
        return None
    return storage if tensor.shape == storage.shape and tensor.is_contiguous() else None


def _is_packed_parameter(tensor: QuantizedTensor) -> bool:
    return isinstance(tensor, nn.Parameter) and get_packed_storage(tensor) is not None


def _needs_weight_gradient(args: Any) -> bool:
    return any(isinstance(value, QuantizedTensor) and value.requires_grad for value in args)


def _is_float_copy(storage: WeightStorage) -> bool:
    return isinstance(storage, PackedStorage) and storage.source_dtype is not None


def _get_window(tensor: QuantizedTensor) -> range:
    first_offset = int(tensor.storage_offset()) if tensor.numel() else 0
    extent = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.weight_storage.get_window(first_offset, first_offset + (extent if tensor.numel() else 0))


def _apply_geometry(values: Tensor, tensor: QuantizedTensor, window: range) -> Tensor:
    """Return the view of `values`, which are those of `window`, that corresponds to `tensor`."""
    shape = tensor.weight_storage.shape
    values = values.contiguous()
    offset = values.storage_offset() + (
        tensor.storage_offset() - window.start * math.prod(shape[1:]) if tensor.numel() else 0
    )
    return values.as_strided(tensor.shape, tensor.stride(), offset)


def _copy_lazily(
    tensor: QuantizedTensor, dtype: Any = None, device: Any = None, non_blocking: bool = False, **options: Any
) -> Tensor | None:
    """Return a cast or moved copy that is still packed, or None if `tensor` must be dequantized for it."""
    storage = tensor.weight_storage
    dtype = dtype or tensor.dtype
    if not isinstance(storage, PackedStorage) or storage.float_values is not None or tensor.ndim < 2:
        return None
    keeps_strides = options.get("memory_format") in (None, torch.preserve_format)
    if not (
        dtype.is_floating_point
        and dtype.itemsize > 1
        and (tensor.is_contiguous() or (keeps_strides and tensor.mT.is_contiguous()))
    ):
        return None
    if dtype != storage.dtype and storage.source_dtype not in (None, storage.dtype):
        return None
    buffer = storage.buffer
    if device is not None and device != storage.device:
        if tensor.numel() < math.prod(storage.shape) or storage.device.type == "meta":
            return None
        buffer = buffer.to(device, non_blocking=non_blocking)
    return _make_copy(tensor, buffer, dtype)


def _make_copy(tensor: QuantizedTensor, buffer: Tensor, dtype: torch.dtype) -> QuantizedTensor:
    storage = tensor.weight_storage.make_copy(buffer, dtype)
    storage.source_dtype = tensor.weight_storage.source_dtype or tensor.dtype
    return QuantizedTensor(storage, tensor)


def _run_write(func: Any, args: Any, kwargs: dict[str, Any], targets: list[Any]) -> Any:
    """Run `func` on fp32 copies of the rows that it writes, and store them if every write can take effect."""
    if torch.Tag.inplace_view in func.tags or func.overloadpacket is aten.set_:
        raise WeightWriteError(f"{func.overloadpacket.__name__} changes its shape or its storage in place")
    windows: dict[WeightStorage, range] = {}
    for tensor in (target for target in targets if isinstance(target, QuantizedTensor)):
        window = _get_window(tensor)
        other = windows.get(tensor.weight_storage, window)
        if not _is_float_copy(tensor.weight_storage):
            windows[tensor.weight_storage] = range(min(window.start, other.start), max(window.stop, other.stop))
    old_values = {storage: storage.read_window(window, torch.float32) for storage, window in windows.items()}
    new_values = {
        storage: values.clone(memory_format=torch.contiguous_format) for storage, values in old_values.items()
    }
    originals: dict[int, Tensor] = {}

    def substitute_operand(tensor: Tensor) -> Tensor:
        if not isinstance(tensor, QuantizedTensor):
            is_input = windows and tensor.is_floating_point() and not any(tensor is target for target in targets)
            return tensor.float() if is_input else tensor
        storage = tensor.weight_storage
        if not any(tensor is target for target in targets):
            return read_values(tensor, torch.float32 if windows else None)
        if storage in windows:
            values = _apply_geometry(new_values[storage], tensor, windows[storage])
        else:
            values = _apply_geometry(storage.materialize_values(), tensor, range(storage.shape[0]))
        originals[id(values)] = tensor
        return values

    plain_args, plain_kwargs = tree_map_only(Tensor, substitute_operand, (args, kwargs))
    result = func(*plain_args, **plain_kwargs)
    is_assignment = func.overloadpacket in _ASSIGNMENTS
    commits = [
        storage.plan_write(window, old_values[storage], new_values[storage], is_assignment)
        for storage, window in windows.items()
    ]
    for commit in commits:
        commit()
    return tree_map_only(Tensor, lambda tensor: originals.get(id(tensor), tensor), result)


def bind_storage(tensor: QuantizedTensor, storage: PackedStorage) -> None:
    """Make `tensor` cover `storage`, in place. Views of its previous storage keep the previous values."""
    with torch._C.DisableTorchFunctionSubclass():
        _SET_DATA(tensor, QuantizedTensor(storage))
    previous_owners = getattr(tensor.weight_storage, "owners", {})
    storage.owners.clear()
    storage.owners.update(previous_owners)
    tensor.weight_storage = storage


def _set_data(tensor: QuantizedTensor, values: Tensor) -> None:
    storage = get_packed_storage(tensor)
    source = get_packed_storage(values)
    if storage is None or (_is_float_copy(storage) and not isinstance(tensor, nn.Parameter)):
        tensor.detach().copy_(values.detach())
    elif source is not None and source.transposed == storage.transposed and values.ndim == tensor.ndim:
        if source is not storage:
            bind_storage(tensor, source.make_copy())
    elif not values.is_floating_point() or values.ndim != tensor.ndim:
        raise WeightWriteError(f"expected {tensor.ndim}-dimensional floats, not {values.dtype} {list(values.shape)}")
    elif not storage.is_loading:
        bind_storage(tensor, quantize_like(storage, values.detach()))


def quantize_like(storage: PackedStorage, values: Tensor) -> PackedStorage:
    """Return a copy of `storage` with the shape, dtype, device and values of `values`."""
    weight = storage.fetch_weight()
    weight = weight._replace(data=weight.data.to(values.device))
    matrix = values.mT if storage.transposed else values
    keeps_rows = values.shape == storage.shape or (matrix.ndim == 2 and matrix.shape[1] == weight.layout.columns)
    if not keeps_rows:
        weight = quantization.quantize_weight(matrix.clone(), weight.layout.encoding, inputs=weight.layout.inputs)
    elif values.shape != storage.shape:
        weight = resize_rows(weight, matrix.clone())
    storage.is_shared = True
    # Values that were read in the narrower dtype and cast are no change.
    narrow_dtype = max(storage.dtype, values.dtype, key=lambda dtype: torch.finfo(dtype).eps)
    result = PackedStorage(layout=weight.layout, buffer=weight.data, dtype=narrow_dtype, transposed=storage.transposed)
    if keeps_rows and not values.is_meta:
        QuantizedTensor(result).copy_(values)
    result.dtype = values.dtype
    return result


def _set_requires_grad(tensor: QuantizedTensor, requires_grad: bool = True) -> Tensor:
    """Packed values cannot follow a gradient, so a tensor that is to be trained becomes a float one."""
    storage = tensor.weight_storage
    if not requires_grad or tensor.requires_grad:
        return tensor.requires_grad_(requires_grad)
    if not isinstance(storage, PackedStorage):
        raise RuntimeError(f"Cannot train this quantized weight: {storage.reason}. Call `model.dequantize()` first.")
    owners = [(layer, name) for layer, name in storage.get_owners() if layer._parameters.get(name) is tensor]
    if not owners:
        tensor.weight_storage = _make_copy(tensor, storage.buffer, tensor.dtype).weight_storage
        tensor.weight_storage.float_values = storage.float_values
        tensor.weight_storage.materialize_values()
        return tensor.requires_grad_()
    with torch.inference_mode(False):
        modules = [layer.make_trainable_module(name) for layer, name in owners]
        torch.utils.swap_tensors(tensor, nn.Parameter(modules[0].get_parameter(owners[0][1]).detach()))
    for (layer, name), module in zip(owners, modules, strict=True):
        module._parameters[name] = tensor
        replace_module_in_place(layer, module)
    return tensor


def _get_address(tensor: QuantizedTensor) -> int:
    storage = tensor.weight_storage
    if _is_float_copy(storage) and not isinstance(tensor, nn.Parameter):
        return _apply_geometry(storage.materialize_values(), tensor, range(storage.shape[0])).data_ptr()
    address = storage.buffer.data_ptr() if isinstance(storage, PackedStorage) else id(storage.layer)
    return address and (address + int(tensor.storage_offset())) | _UNMAPPED_ADDRESS_BIT


def _get_untyped_storage(tensor: QuantizedTensor) -> Any:
    if not _is_float_copy(tensor.weight_storage) or isinstance(tensor, nn.Parameter):
        raise RuntimeError("A quantized weight has no float storage. `weight.clone()` returns its values in one.")
    return tensor.weight_storage.materialize_values().untyped_storage()


def _count_bytes(tensor: QuantizedTensor) -> int:
    storage = get_packed_storage(tensor)
    return tensor.nbytes if storage is None else storage.weight.layout.nbytes


def _pin_memory(tensor: QuantizedTensor, *args: Any, **kwargs: Any) -> Tensor:
    if get_packed_storage(tensor) is None:
        return read_values(tensor).pin_memory(*args, **kwargs)
    return _make_copy(tensor, tensor.weight_storage.buffer.pin_memory(*args, **kwargs), tensor.dtype)


def _forward_to_buffer(method: Callable[..., Any]) -> Callable[..., Any]:
    def call_method(tensor: QuantizedTensor, *args: Any) -> Any:
        result = method(getattr(tensor.weight_storage, "buffer", torch.empty(0)), *args)
        return tensor if isinstance(result, Tensor) else result

    return call_method


def _forward_to_values(method: Callable[..., Any]) -> Callable[..., Any]:
    return lambda tensor, *args, **kwargs: method(read_values(tensor), *args, **kwargs)


_SET_DATA = cast(Any, Tensor.data).__set__
# The methods that torch does not route through `__torch_dispatch__`.
_METHODS: dict[Any, Callable[..., Any]] = {
    _SET_DATA: _set_data,
    cast(Any, Tensor.requires_grad).__set__: _set_requires_grad,
    Tensor.requires_grad_: _set_requires_grad,
    cast(Any, Tensor.nbytes).__get__: _count_bytes,
    Tensor.data_ptr: _get_address,
    Tensor.untyped_storage: _get_untyped_storage,
    Tensor.storage: _get_untyped_storage,
    Tensor.pin_memory: _pin_memory,
    **{
        method: _forward_to_buffer(method)
        for method in (Tensor.is_pinned, Tensor.record_stream, Tensor.share_memory_, Tensor.is_shared)
    },
    **{
        method: _forward_to_values(method)
        for method in (Tensor.numpy, Tensor.tolist, Tensor.__array__, Tensor.__dlpack__)
    },
}
