"""Diffusers' models and pipelines, recognized by class name so that Diffusers is never imported."""

from functools import partial
from typing import Any

from torch import nn


def is_diffusers_instance(value: object, class_name: str) -> bool:
    return any(cls.__name__ == class_name and cls.__module__.startswith("diffusers.") for cls in type(value).__mro__)


class PipelineModule(nn.Module):
    """Wraps a pipeline as an `nn.Module` whose children are its components."""

    def __init__(self, pipeline: Any) -> None:
        super().__init__()
        self.forward = pipeline.__call__
        for name, component in pipeline.components.items():
            if isinstance(component, nn.Module):
                self.add_module(name, component)

    def get_skip_reasons(self) -> dict[str, str]:
        autoencoders = [
            (name, component) for name, component in self.named_children() if name.endswith(("vae", "movq"))
        ]
        reason = "an autoencoder has few linear weights, and its errors appear directly in the image"
        return {
            name: reason for prefix, component in autoencoders for name, _ in component.named_modules(prefix=prefix)
        }


def disable_save_pretrained(module: nn.Module) -> None:
    """Diffusers would write the packed bytes without their metadata, perhaps over the float weights."""
    if is_diffusers_instance(module, "ModelMixin"):
        vars(module)["save_pretrained"] = partial(_reject_save, type(module).__name__)


def enable_save_pretrained(module: nn.Module) -> None:
    if is_diffusers_instance(module, "ModelMixin"):
        vars(module).pop("save_pretrained", None)


def _reject_save(class_name: str, *args: Any, **kwargs: Any) -> None:
    raise ValueError(f"Diffusers cannot load a quantized {class_name}. Use hf_lowbit.save and hf_lowbit.load.")
