"""The patch that runs a model through the traced runtime."""

from dataclasses import dataclass

from torch import nn
from transformers import GenerationMixin

from hf_lowbit.generation.model_mixin import CompiledGenerationMixin
from hf_lowbit.layers.class_swap import add_mixin
from hf_lowbit.runtime.compiled_module import CompiledModuleMixin, attach_runtime

from .registry import Part


def compile_model(model: nn.Module) -> None:
    attach_runtime(model)
    for module in model.modules():
        if isinstance(module, GenerationMixin) and isinstance(module, CompiledModuleMixin):
            add_mixin(module, CompiledGenerationMixin)


@dataclass(frozen=True)
class Fuse:
    """Run the part through the traced runtime. Every model gets this unless `optimize_model=False`."""

    def __call__(self, part: Part) -> None:
        compile_model(part.module)
