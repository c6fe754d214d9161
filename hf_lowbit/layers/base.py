"""The base class of every layer with packed weights."""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Self, cast

import torch
from torch import Tensor, nn

from hf_lowbit.formats import BlockedWeight, FormatError, Layout
from hf_lowbit.formats.descriptor import strip_descriptor
from hf_lowbit.kernels import ops

from .class_swap import copy_module_as, get_original_class, replace_module_in_place
from .observer import Observer
from .quantized_tensor import QuantizedTensor, bind_storage, get_packed_storage, make_parameter
from .state_dict import read_state_entry
from .weight_storage import PackedStorage
from .weight_update import WeightWriteError

logger = logging.getLogger(__name__)


class QuantizedLayer(nn.Module):
    """A module whose weights are `QuantizedTensor` parameters, under the names of the float ones."""

    labels: Mapping[str, tuple[str, str]] = {}  # each weight's qtype and quantization method, for `report`
    observer: Observer | None = None
    float_class: type  # of the module that it replaces
    transposed: bool = False  # the float weights are [columns, rows]
    is_loading: bool = False  # `from_pretrained` is assigning bytes, and running initializers that must not write

    @classmethod
    def from_float(cls, module: nn.Module, weights: Mapping[str, BlockedWeight]) -> Self:
        """Return the quantized form of a float module, which shares everything but `weights` with it."""
        layer = copy_module_as(module, cls)
        layer.float_class = get_original_class(module)
        layer.transposed = cls.has_transposed_weights(module)
        for name, weight in weights.items():
            layer.set_packed_weight(name, weight)
        return layer

    @staticmethod
    def has_transposed_weights(module: nn.Module) -> bool:
        return False

    def to_float(self, dtype: torch.dtype) -> nn.Module:
        """Return a module of `float_class` that contains the dequantized weights."""
        module = copy_module_as(self, self.float_class)
        for name in ("labels", "observer", "lowbit_config", "float_class", "transposed", "is_loading"):
            vars(module).pop(name, None)
        for name in self.layouts:
            weight = ops.dequantize(self.load_packed_weight(name), dtype)
            module._parameters[name] = nn.Parameter(weight.mT.contiguous() if self.transposed else weight)
        return module

    def make_trainable_module(self, name: str) -> nn.Module:
        """Return the float module that must replace this layer for parameter `name` to be trained or replaced."""
        if self.get_offload_hook() is not None:
            raise ValueError(f"Cannot dequantize {name} of an offloaded layer. Load the model without offloading.")
        module = self.to_float(self.float_dtype)
        if name not in module._parameters:
            raise ValueError(f"Cannot dequantize {name}, which is half of a weight. Call `model.dequantize()` first.")
        for other_name, parameter in module.named_parameters(recurse=False):
            if parameter is not self._parameters.get(other_name):
                parameter.requires_grad_(False)
        vars(module)["lowbit_float_reason"] = "it was made trainable or given a float parameter"
        logger.info("Dequantized a %s because its %s became a float parameter", type(module).__name__, name)
        return module

    def get_storage(self, name: str = "weight") -> PackedStorage:
        return cast(QuantizedTensor, self._parameters[name]).weight_storage

    def get_storages(self) -> dict[str, PackedStorage]:
        parameters: Any = self._parameters.items()
        return {name: value.weight_storage for name, value in parameters if isinstance(value, QuantizedTensor)}

    @property
    def layouts(self) -> dict[str, Layout]:
        return {name: storage.weight.layout for name, storage in self.get_storages().items()}

    @property
    def float_dtype(self) -> torch.dtype:
        """The dtype of the float weights. It follows `.to()`."""
        return next(iter(self.get_storages().values())).dtype

    def set_float_dtype(self, dtype: torch.dtype) -> None:
        for name, storage in self.get_storages().items():
            self._replace_storage(name, storage.make_copy(dtype=dtype))

    @property
    def weight(self) -> Tensor:
        if "weight" not in self._parameters:
            raise AttributeError("weight")
        return self.get_float_weight("weight")

    def get_float_weight(self, name: str) -> Tensor:
        """Return parameter `name`. Under `torch.compile` it is a dequantization, which is dropped if it is unused."""
        if not torch.compiler.is_dynamo_compiling():
            return self._parameters[name]  # type: ignore[return-value]
        values = ops.dequantize(self.get_packed_weight(name), self.get_storage(name).dtype)
        return values.mT.contiguous() if self.transposed else values

    def get_packed_weight(self, name: str = "weight") -> BlockedWeight:
        """Return the layout and the packed bytes of parameter `name`."""
        return self.get_storage(name).weight

    def get_offload_hook(self) -> Any:
        """Return the hook of Accelerate's that loads this layer's tensors for each call, or None."""
        hook = vars(self).get("_hf_hook")
        return next(
            (inner_hook for inner_hook in getattr(hook, "hooks", [hook]) if getattr(inner_hook, "offload", False)), None
        )

    def get_offload_map(self) -> Any:
        """Return the mapping in which Accelerate keeps this layer's tensors, or None if they are not offloaded."""
        return getattr(self.get_offload_hook(), "weights_map", None)

    def load_packed_weight(self, name: str = "weight") -> BlockedWeight:
        """Like `get_packed_weight`, but it also reads the bytes of an offloaded layer."""
        weight = self.get_packed_weight(name)
        if not weight.data.is_meta or (weights_map := self.get_offload_map()) is None:
            return weight
        value = weights_map[name]
        return (
            value.weight_storage.weight
            if isinstance(value, QuantizedTensor)
            else strip_descriptor(weight.layout, value)
        )

    def set_packed_weight(self, name: str, weight: BlockedWeight) -> None:
        """Replace parameter `name` with a new one over `weight`, whose bytes may end with their descriptor."""
        previous = self._parameters.get(name)
        if previous is None:
            previous = next((value for value in self._parameters.values() if value is not None), None)
        dtype = previous.dtype if previous is not None and previous.is_floating_point() else torch.float32
        storage = PackedStorage(layout=weight.layout, buffer=weight.data, dtype=dtype, transposed=self.transposed)
        self.set_parameter(name, make_parameter(storage))

    def set_parameter(self, name: str, parameter: Any) -> None:
        """Use the quantized `parameter` as `name`. Layers that are given the same one are tied."""
        self._parameters[name] = parameter
        parameter.weight_storage.owners[self] = name

    def claim_parameters(self) -> None:
        """Register with the weights' storages, after the layer's attributes were set directly."""
        for name, storage in self.get_storages().items():
            storage.owners[self] = name

    def __setstate__(self, state: Any) -> None:
        super().__setstate__(state)
        self.claim_parameters()

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(vars(self).get("_parameters", {}).get(name), QuantizedTensor):
            self.register_parameter(name, value)
        else:
            super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        if isinstance(self._parameters.get(name), QuantizedTensor):
            replace_module_in_place(self, self.make_trainable_module(name))
        nn.Module.__delattr__(self, name)

    def register_parameter(self, name: str, param: Any) -> None:
        """A quantized parameter is tied to. Any other turns the layer into a float one."""
        if not isinstance(self._parameters.get(name), QuantizedTensor):
            return super().register_parameter(name, param)
        if param is not None and not isinstance(param, nn.Parameter):
            raise TypeError(f"Cannot assign a {type(param).__name__} to {name}. Pass an nn.Parameter, or set `.data`.")
        storage = get_packed_storage(param)
        if storage is not None and storage.transposed == self.transposed:
            return self.set_parameter(name, param)
        if param is not None and not param.is_floating_point():
            if not self.is_loading:
                raise WeightWriteError(f"expected floats, not {param.dtype}; `load_state_dict` takes packed bytes")
            return self.set_packed_weight(
                name, BlockedWeight(layout=self.get_packed_weight(name).layout, data=param.data)
            )
        if not self.is_loading:
            module = self.make_trainable_module(name)
            if isinstance(param, QuantizedTensor):
                torch.utils.swap_tensors(param, nn.Parameter(param.detach().clone(), param.requires_grad))
            module._parameters[name] = param
            replace_module_in_place(self, module)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        if fn(torch.empty(0, dtype=torch.uint8, device="cpu")).dtype != torch.uint8:
            raise TypeError(
                "Cannot cast packed weights from torch.uint8. Use `module.to(dtype)`, which casts only float tensors."
            )
        storages = self.get_storages()
        with self._hide_packed_parameters():
            super()._apply(fn, recurse)
        for name, storage in storages.items():
            buffer = self.convert_buffer(fn, storage.buffer)
            dtype = fn(torch.empty(0, dtype=storage.dtype, device="cpu")).dtype
            if buffer is not storage.buffer or dtype != storage.dtype:
                self._replace_storage(name, storage.make_copy(buffer, dtype))
        return self

    @contextmanager
    def _hide_packed_parameters(self) -> Iterator[None]:
        """Let a method of `nn.Module` see only the float parameters."""
        parameters = self._parameters
        self._parameters = {name: value for name, value in parameters.items() if not isinstance(value, QuantizedTensor)}
        try:
            yield
        finally:
            parameters.update(self._parameters)
            self._parameters = parameters

    def _replace_storage(self, name: str, storage: PackedStorage) -> None:
        """Change parameter `name` in place, so that ties hold. torch cannot do that to or from the meta device."""
        parameter: Any = self._parameters[name]
        if storage.buffer.is_meta == parameter.is_meta:
            bind_storage(parameter, storage)
        else:
            parameter = make_parameter(storage)
        self.set_parameter(name, parameter)

    def convert_buffer(self, convert: Callable[[Tensor], Tensor], buffer: Tensor) -> Tensor:
        return convert(buffer)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name, parameter in self._parameters.items():
            if isinstance(parameter, QuantizedTensor) and not keep_vars:
                storage = parameter.weight_storage
                destination[prefix + name] = storage.buffer if self.is_loading else storage.get_described_buffer()
        if metadata := getattr(destination, "_metadata", {}).get(prefix[:-1]):
            metadata["labels"] = dict(self.labels)

    def plan_state_load(self, state_dict: Any, prefix: str, metadata: Any, assign: bool = False) -> dict[str, Any]:
        """Return for each packed weight in `state_dict` the storage that will replace it, or raise FormatError."""
        storages: dict[str, Any] = {}
        for name, parameter in self._parameters.items():
            if isinstance(parameter, QuantizedTensor) and prefix + name in state_dict:
                try:
                    recorded_key = metadata.get("layouts", {}).get(name)
                    storages[name] = read_state_entry(parameter, state_dict[prefix + name], recorded_key, assign)
                except (FormatError, WeightWriteError) as error:
                    raise FormatError(f"{prefix}{name}: {error}") from error
        return storages

    def _load_from_state_dict(self, state_dict: Any, prefix: str, local_metadata: Any, *args: Any) -> None:
        _, missing_keys, _, errors = args
        try:
            storages = self.plan_state_load(
                state_dict, prefix, local_metadata, local_metadata.get("assign_to_params_buffers", False)
            )
        except FormatError as error:
            errors.append(str(error))
            return
        packed_keys = {prefix + name for name in self.get_storages()}
        missing_keys += sorted(packed_keys - state_dict.keys())
        float_state = {key: value for key, value in state_dict.items() if key not in packed_keys}
        with self._hide_packed_parameters():
            super()._load_from_state_dict(float_state, prefix, local_metadata, *args)
        for name, storage in storages.items():
            if storage.weight.layout != self.get_packed_weight(name).layout:
                self.labels = {key: label for key, label in self.labels.items() if key != name}
            self._replace_storage(name, storage)
        if storages:
            self.labels = local_metadata.get("labels", self.labels)


def has_quantized_layers(module: nn.Module) -> bool:
    return any(isinstance(layer, QuantizedLayer) for layer in module.modules())
