"""Patches of Diffusers. Each `patch_` function takes the module that it changes."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

from safetensors.torch import load_file
from torch import Tensor
from wrapt import wrap_function_wrapper

from hf_lowbit.config import QUANT_METHOD, LowBitConfig
from hf_lowbit.formats import FormatError
from hf_lowbit.formats.descriptor import validate_buffer
from hf_lowbit.layers.quantized_tensor import bind_storage, get_packed_storage
from hf_lowbit.layers.weight_storage import PackedStorage

_UNSUPPORTED_MESSAGE = (
    "Diffusers takes a LowBitConfig in a model's `from_pretrained`, and in "
    "`PipelineQuantizationConfig(quant_mapping={component: config})`. Otherwise load the float model, and call "
    "`hf_lowbit.quantize(model, config)`."
)


def patch_model_loading(quantize: Callable[..., Any], module: Any) -> None:
    """Diffusers has no registry of quantizers, so a model is quantized after it has loaded."""
    wrap_function_wrapper(module, "ModelMixin.from_pretrained", partial(_load_and_quantize, quantize))


def _load_and_quantize(
    quantize: Callable[..., Any], original: Callable[..., Any], _: Any, args: Any, kwargs: Any
) -> Any:
    config = kwargs.get("quantization_config")
    if not isinstance(config, LowBitConfig):
        return original(*args, **kwargs)
    result = original(*args, **kwargs | {"quantization_config": None})
    quantize(result[0] if kwargs.get("output_loading_info") else result, config)
    return result


def patch_quantizer_selection(module: Any) -> None:
    """Other loaders, such as `from_single_file`, would report an unknown method without naming what works."""
    wrap_function_wrapper(module, "DiffusersAutoQuantizer.from_config", _reject_config)


def _reject_config(original: Callable[..., Any], _: Any, args: Any, kwargs: Any) -> Any:
    if isinstance(args[0] if args else kwargs["quantization_config"], LowBitConfig):
        raise ValueError(_UNSUPPORTED_MESSAGE)
    return original(*args, **kwargs)


def patch_pipeline_config(module: Any) -> None:
    """`quant_backend="lowbit"` would be reported as unknown without naming what works."""
    wrap_function_wrapper(module, "PipelineQuantizationConfig.post_init", _reject_backend)


def _reject_backend(original: Callable[..., Any], config: Any, args: Any, kwargs: Any) -> Any:
    if config.quant_backend == QUANT_METHOD:
        raise ValueError(_UNSUPPORTED_MESSAGE)
    return original(*args, **kwargs)


class PackedBytesProxy:
    """Replaces a quantized parameter in a group that is offloaded to disk. Its `data` is the packed bytes."""

    def __init__(self, parameter: Any) -> None:
        self.parameter = parameter
        self.layout = parameter.weight_storage.weight.layout

    @property
    def data(self) -> Tensor:
        return self.parameter.weight_storage.get_described_buffer()

    @data.setter
    def data(self, buffer: Tensor) -> None:
        previous = self.parameter.weight_storage
        storage = PackedStorage(layout=self.layout, buffer=buffer, dtype=previous.dtype, transposed=previous.transposed)
        bind_storage(self.parameter, storage)


def patch_group_offloading(module: Any) -> None:
    """Offloading to disk saves each parameter's `data`, then assigns it uninitialized floats."""
    wrap_function_wrapper(module, "ModuleGroup.__init__", _create_group)
    wrap_function_wrapper(module, "ModuleGroup._offload_to_disk", _offload_group)
    if hasattr(module, "_can_stage"):
        wrap_function_wrapper(module, "_can_stage", _can_stage_tensor)


def _can_stage_tensor(original: Callable[..., bool], _: Any, args: Any, kwargs: Any) -> bool:
    """A stream's pinned staging buffer would receive the dequantized values instead of the bytes."""
    return get_packed_storage(args[0]) is None and original(*args, **kwargs)


def _create_group(original: Callable[..., None], group: Any, args: Any, kwargs: Any) -> None:
    original(*args, **kwargs)
    if group.offload_to_disk_path is not None:
        group.key_to_tensor = {
            key: tensor if get_packed_storage(tensor) is None else PackedBytesProxy(tensor)
            for key, tensor in group.key_to_tensor.items()
        }
        group.tensor_to_key = {tensor: key for key, tensor in group.key_to_tensor.items()}


def _offload_group(original: Callable[..., None], group: Any, args: Any, kwargs: Any) -> None:
    proxies = {key: value for key, value in group.key_to_tensor.items() if isinstance(value, PackedBytesProxy)}
    if not proxies:
        return original(*args, **kwargs)
    path = group.safetensors_file_path
    if not group._is_offloaded_to_disk and os.path.exists(path):  # Diffusers reuses any file that has this name
        _validate_group_file(path, proxies)
    original(*args, **kwargs)
    # The kernels trust a weight's column indices, so it gets the memory-mapped file instead of uninitialized bytes.
    buffers = load_file(path)
    for key, proxy in proxies.items():
        proxy.data = buffers[key]


def _validate_group_file(path: str, proxies: dict[str, PackedBytesProxy]) -> None:
    buffers = load_file(path)
    try:
        for key, proxy in proxies.items():
            validate_buffer(proxy.layout, buffers[key])
    except (FormatError, KeyError) as error:
        raise FormatError(f"{path} contains another model's weights. Use an empty `offload_to_disk_path`.") from error
