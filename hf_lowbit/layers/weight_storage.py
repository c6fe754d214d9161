"""What backs a `QuantizedTensor`: packed bytes, or values that are computed on demand."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from hf_lowbit import quantization
from hf_lowbit.formats import BlockedWeight, Layout
from hf_lowbit.formats.descriptor import append_descriptor, strip_descriptor
from hf_lowbit.kernels import ops

from .weight_update import WIDE_QTYPE, MatrixUpdate, WeightWriteError, is_lossy, plan_matrix_update, quantize_wider


class WeightStorage:
    """The values of a contiguous float tensor of `shape`. A window is a range of indices along its first axis."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    def prepare_read(self) -> None:
        """Called when a view of the storage is made."""

    def get_window(self, first_offset: int, last_offset: int) -> range:
        """Return a window that can be read alone and covers the elements from `first_offset` to `last_offset`."""
        return range(self.shape[0])

    def read_window(self, window: range, dtype: torch.dtype) -> Tensor:
        raise NotImplementedError

    def plan_write(
        self, window: range, old_values: Tensor, new_values: Tensor, is_assignment: bool
    ) -> Callable[[], None]:
        """Return a function that stores fp32 `new_values` in `window`, or raise WeightWriteError."""
        raise NotImplementedError


class ComputedStorage(WeightStorage):
    """A weight that a layer derives from several tensors."""

    def __init__(self, layer: Any, shape: tuple[int, ...], reason: str) -> None:
        self.layer = layer
        self.shape = shape
        self.reason = reason  # why it cannot be written
        self.dtype = layer.float_dtype
        self.device = next(iter(layer.get_storages().values())).device

    def read_window(self, window: range, dtype: torch.dtype) -> Tensor:
        values = self.layer.dequantize(dtype)
        return values.mT.contiguous() if self.layer.transposed else values

    def plan_write(
        self, window: range, old_values: Tensor, new_values: Tensor, is_assignment: bool
    ) -> Callable[[], None]:
        if not self.layer.is_loading and not torch.equal(old_values.to(self.dtype), new_values.to(self.dtype)):
            raise WeightWriteError(self.reason)
        return lambda: None


class PackedStorage(WeightStorage):
    """Packed bytes. `buffer` contains `weight.data`, and may end with its descriptor."""

    weight: BlockedWeight
    buffer: Tensor
    # Set on the result of a cast or a move: the dtype that it was cast from. A write turns such a copy into floats.
    source_dtype: torch.dtype | None = None
    float_values: Tensor | None = None

    def __init__(self, layout: Layout, buffer: Tensor, dtype: torch.dtype, transposed: bool) -> None:
        self.dtype = dtype
        self.transposed = transposed  # the float weight is [(experts,) columns, rows]
        self.owners: WeakKeyDictionary[Any, str] = WeakKeyDictionary()  # each layer, and its name for the weight
        self.set_buffer(layout, buffer)

    def __reduce__(self) -> tuple[Any, ...]:
        return PackedStorage, (self.weight.layout, self.buffer, self.dtype, self.transposed)

    @torch.inference_mode(False)
    def set_buffer(self, layout: Layout, buffer: Tensor, is_shared: bool = True) -> None:
        """Use `buffer` from now on. If `is_shared`, it is copied before the first write."""
        if buffer.is_inference():  # autograd cannot save an inference tensor, but it can save an alias
            geometry = buffer.untyped_storage(), buffer.storage_offset(), buffer.shape, buffer.stride()
            buffer = torch.empty(0, dtype=buffer.dtype, device=buffer.device).set_(*geometry)
        # As a Parameter, it is a static input of a compiled CUDA graph and is not copied for each replay.
        data = nn.Parameter(strip_descriptor(layout, buffer).data, requires_grad=False)
        self.weight = BlockedWeight(layout=layout, data=data)
        self.buffer = buffer.detach()
        self.is_shared = is_shared
        self.device = buffer.device
        matrix_shape = (layout.columns, layout.rows) if self.transposed else (layout.rows, layout.columns)
        self.shape = (layout.experts, *matrix_shape) if layout.experts else matrix_shape

    def get_owners(self) -> list[tuple[Any, str]]:
        """Return the quantized layers that have used this weight, each with its name for it."""
        return [(layer, name) for layer, name in self.owners.items() if hasattr(type(layer), "get_storages")]

    @property
    def is_loading(self) -> bool:
        return any(layer.is_loading for layer, _ in self.get_owners())

    def make_copy(self, buffer: Tensor | None = None, dtype: torch.dtype | None = None) -> "PackedStorage":
        """Return a storage for the same layers with another `buffer` or `dtype`. Bytes are shared until a write."""
        self.is_shared = True
        storage = PackedStorage(
            layout=self.weight.layout,
            buffer=self.buffer if buffer is None else buffer,
            dtype=dtype or self.dtype,
            transposed=self.transposed,
        )
        storage.owners.update(self.owners)
        return storage

    def get_described_buffer(self) -> Tensor:
        """Return the bytes with their descriptor, as a state dict contains them. The first call appends it."""
        if self.buffer.shape == self.weight.layout.shape:
            self.set_buffer(self.weight.layout, append_descriptor(self.weight))
        self.is_shared = True
        return self.buffer

    def fetch_weight(self) -> BlockedWeight:
        """Return the packed weight. Bytes that Accelerate has offloaded are read to their execution device."""
        for layer, name in self.get_owners() if self.device.type == "meta" else ():
            if (hook := layer.get_offload_hook()) is not None:
                weight = layer.load_packed_weight(name)
                return weight._replace(data=weight.data.to(hook.execution_device))
        return self.weight

    def get_window(self, first_offset: int, last_offset: int) -> range:
        if self.transposed and not self.weight.layout.experts:
            return range(self.shape[0])
        stride = self.shape[1] * self.shape[2] if self.weight.layout.experts else self.shape[1]
        return range(first_offset // stride, last_offset // stride + 1)

    def read_window(self, window: range, dtype: torch.dtype) -> Tensor:
        if self.float_values is not None:
            return self.float_values[window.start : window.stop].to(dtype)
        weight = self.fetch_weight()
        read_dtype = self.source_dtype or dtype
        if weight.layout.experts:
            layout = replace(weight.layout, experts=len(window))
            weight = BlockedWeight(layout=layout, data=weight.data[window.start : window.stop])
        elif len(window) < self.shape[0]:
            rows = torch.arange(window.start, window.stop, device=weight.data.device)
            return ops.lookup(rows, weight, read_dtype).to(dtype)
        values = ops.dequantize(weight, read_dtype).to(dtype)
        return values.mT.contiguous() if self.transposed else values

    def materialize_values(self) -> Tensor:
        """Turn this storage into a float one that no layer owns, and return its values."""
        if self.float_values is None:
            with torch.inference_mode(False):
                self.float_values = self.read_window(range(self.shape[0]), self.dtype)
        return self.float_values

    def plan_write(
        self, window: range, old_values: Tensor, new_values: Tensor, is_assignment: bool
    ) -> Callable[[], None]:
        if self.is_loading:  # `_init_weights` also runs on weights that were loaded
            return lambda: None
        if self.device.type == "meta":
            raise WeightWriteError("it is offloaded or on the meta device")
        if not new_values.isfinite().all():
            raise WeightWriteError("the new values contain NaN or infinity")
        if self.transposed:
            old_values = old_values.mT
            new_values = new_values.mT
        weight = self.weight
        if weight.layout.experts:
            changes = zip(window, old_values, new_values, strict=True)
            updates = [plan_matrix_update(weight, index, 0, old, new, self.dtype) for index, old, new in changes]
        else:
            updates = [plan_matrix_update(weight, 0, window.start, old_values, new_values, self.dtype)]
        replaced_count = sum(len(update.replaced_rows) for update in updates)
        is_partial = len(window) < self.shape[0] or 2 * replaced_count <= weight.layout.rows * len(updates)
        writes_zero_columns = any(update.writes_zero_columns for update in updates)
        if writes_zero_columns or (is_lossy(updates) and not (is_partial and is_assignment)):
            if is_partial and not writes_zero_columns:
                bit_count = weight.layout.encoding.bits
                raise WeightWriteError(f"the change is so small that rounding to {bit_count} bits would lose it")
            if is_partial:
                raise WeightWriteError("it sets columns that were all zero when the weight was quantized")
            wide_weight = quantize_wider(weight, old_values, new_values)
            return lambda: self._set_wide_weight(wide_weight)
        return lambda: self._apply_updates(updates)

    @torch.inference_mode(False)
    def _apply_updates(self, updates: list[MatrixUpdate]) -> None:
        if any(len(update.scaled_rows) or len(update.replaced_rows) for update in updates):
            if self.is_shared:
                self.set_buffer(self.weight.layout, self.buffer.clone(), is_shared=False)
            for update in updates:
                update.apply_to(self.weight)
            self.weight = self.weight._replace()  # whatever was derived from the values is keyed on this identity

    def widen_weight(self) -> None:
        """Requantize a weight of fewer than 8 bits to WIDE_QTYPE, in place, so that ties hold."""
        layout = self.weight.layout
        if layout.encoding.bits < 8 and self.device.type != "meta":
            self._set_wide_weight(
                quantization.quantize_weight(ops.dequantize(self.weight), WIDE_QTYPE, inputs=layout.inputs)
            )

    def _set_wide_weight(self, weight: BlockedWeight) -> None:
        self.set_buffer(weight.layout, weight.data, is_shared=False)
        for layer, name in self.get_owners():
            if layer.get_storages().get(name) is self:
                layer.labels = {**layer.labels, name: (WIDE_QTYPE, "widened to keep a small change")}
