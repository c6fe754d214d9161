"""DDP and FSDP2, which communicate a quantized weight as its packed bytes."""

from collections.abc import Callable
from contextvars import ContextVar
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from wrapt import wrap_function_wrapper

from hf_lowbit.formats import BlockedWeight, FormatError
from hf_lowbit.formats.descriptor import read_descriptor, strip_descriptor
from hf_lowbit.layers import QuantizedLayer
from hf_lowbit.layers.class_swap import Mixin, add_mixin
from hf_lowbit.layers.quantized_tensor import get_packed_storage, make_parameter
from hf_lowbit.layers.weight_storage import PackedStorage
from hf_lowbit.layers.weight_update import WeightWriteError

_is_fsdp_reading = ContextVar("is_fsdp_reading", default=False)


def patch_ddp(distributed_utils: Any) -> None:
    """DDP broadcasts the first rank's parameters. Broadcast floats would be rounded again on the other ranks."""
    wrap_function_wrapper(distributed_utils, "_sync_params_and_buffers", _broadcast_packed_bytes)


def _broadcast_packed_bytes(original: Callable[..., None], _: Any, args: Any, kwargs: Any) -> None:
    process_group, tensors, *other_args = args
    storages = [get_packed_storage(tensor) for tensor in tensors]
    if layouts := [storage.weight.layout for storage in storages if storage]:
        first_layouts = list(layouts)  # a bit budget may choose other qtypes on another kind of processor
        source_rank = other_args[1] if len(other_args) > 1 else kwargs["src"]
        torch.distributed.broadcast_object_list(first_layouts, group=process_group, group_src=source_rank)
        for storage, layout in zip(filter(None, storages), first_layouts, strict=True):
            if layout != storage.weight.layout:
                storage.set_buffer(layout, storage.buffer.new_empty(layout.shape))
    tensors = [
        storage.weight.data.data if storage else tensor for tensor, storage in zip(tensors, storages, strict=True)
    ]
    original(process_group, tensors, *other_args, **kwargs)


def patch_fsdp(param_group_module: Any) -> None:
    """FSDP2 shards a parameter by its shape, and finds it again through `getattr`. Both must see the packed bytes."""
    wrap_function_wrapper(param_group_module, "FSDPParamGroup.__init__", _shard_packed_bytes)
    wrap_function_wrapper(param_group_module, "FSDPParam.reset_sharded_param", _read_packed_bytes)


def _shard_packed_bytes(original: Callable[..., None], _: Any, args: Any, kwargs: Any) -> None:
    parameters, *other_args = args
    original([_expose_packed_bytes(parameter) for parameter in parameters], *other_args, **kwargs)


def _read_packed_bytes(original: Callable[..., None], _: Any, args: Any, kwargs: Any) -> None:
    token = _is_fsdp_reading.set(True)
    try:
        original(*args, **kwargs)
    finally:
        _is_fsdp_reading.reset(token)


def _expose_packed_bytes(parameter: nn.Parameter) -> nn.Parameter:
    """Replace a quantized `parameter` with a uint8 one in each of its layers, and return that."""
    if (storage := get_packed_storage(parameter)) is None:
        return parameter
    buffer = nn.Parameter(storage.get_described_buffer(), requires_grad=False)
    for layer, name in storage.get_owners():
        if layer._parameters.get(name) is parameter:
            templates = vars(layer).get("storage_templates", {}) | {name: storage.make_copy(buffer.to("meta"))}
            add_mixin(layer, FullyShardedMixin, storage_templates=templates)
            layer._parameters[name] = buffer
    return buffer


class ShardedStorage(PackedStorage):
    """The bytes that FSDP has put in a layer at this moment: a DTensor, or a plain tensor during a forward pass."""

    def __init__(self, template: PackedStorage, buffer: Tensor) -> None:
        vars(self).update(vars(template), buffer=buffer, device=buffer.device)
        layout = template.weight.layout
        self.is_sharded = hasattr(buffer, "full_tensor")
        self.weight = BlockedWeight(layout=layout, data=buffer) if self.is_sharded else strip_descriptor(layout, buffer)

    @cached_property
    def _gathered_weight(self) -> BlockedWeight:
        return strip_descriptor(self.weight.layout, self.buffer.full_tensor())  # type: ignore[attr-defined]

    def fetch_weight(self) -> BlockedWeight:
        return self._gathered_weight if self.is_sharded else self.weight

    def prepare_read(self) -> None:
        self.fetch_weight()  # ranks may use a view unequally often, so they gather when it is made

    def make_copy(self, buffer: Tensor | None = None, dtype: torch.dtype | None = None) -> PackedStorage:
        return super().make_copy(self.fetch_weight().data if buffer is None or buffer is self.buffer else buffer, dtype)

    def plan_write(self, *args: Any) -> Callable[[], None]:
        raise WeightWriteError("it is sharded over ranks")


class FullyShardedMixin(Mixin):
    """A layer whose parameters are the uint8 tensors that FSDP manages."""

    storage_templates: dict[str, PackedStorage]  # on the meta device

    def get_storage(self, name: str = "weight") -> PackedStorage:
        return ShardedStorage(self.storage_templates[name], self._parameters[name])  # type: ignore[arg-type]

    def get_storages(self) -> dict[str, PackedStorage]:
        return {name: self.get_storage(name) for name in self.storage_templates}

    def get_packed_weight(self, name: str = "weight") -> BlockedWeight:
        layout = self.storage_templates[name].weight.layout
        buffer: Any = self._parameters[name]
        if hasattr(buffer, "full_tensor"):
            raise RuntimeError(
                "The quantized weight is sharded over ranks. Call it through the module that `fully_shard` was given, "
                "or `unshard()` that first."
            )
        return strip_descriptor(layout, buffer)

    def load_packed_weight(self, name: str = "weight") -> BlockedWeight:
        return self.get_storage(name).fetch_weight()

    def get_float_weight(self, name: str) -> Tensor:
        if _is_fsdp_reading.get():
            return self._parameters[name]  # type: ignore[return-value]
        if torch.compiler.is_dynamo_compiling():
            return QuantizedLayer.get_float_weight(self, name)  # type: ignore[arg-type]
        return make_parameter(self.get_storage(name))

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self).get("storage_templates", ()) and getattr(value, "dtype", None) == torch.uint8:
            self._parameters[name] = value
        elif name in vars(self).get("storage_templates", ()):
            raise WeightWriteError("it is sharded over ranks")
        else:
            super().__setattr__(name, value)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        for template in self.storage_templates.values():
            template.dtype = fn(torch.empty(0, dtype=template.dtype, device="cpu")).dtype
        return nn.Module._apply(self, fn, recurse)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        for name, template in self.storage_templates.items():
            if (value := state_dict.get(prefix + name)) is not None:
                buffer = value.full_tensor() if hasattr(value, "full_tensor") else value
                if read_descriptor(buffer) != template.weight.layout:
                    raise FormatError(f"{prefix}{name}: a sharded weight can load only bytes of its own layout")
        nn.Module._load_from_state_dict(self, state_dict, prefix, *args)
