"""The mixin that runs a module's calls as compiled graphs, and eagerly whenever the result could differ."""

import inspect
import logging
import re
from contextvars import ContextVar
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_modules
from torch.utils.hooks import RemovableHandle
from transformers.utils import output_capturing

from hf_lowbit.kernels.ir import UnsupportedGraphError
from hf_lowbit.kernels.ops import can_bypass_dispatcher
from hf_lowbit.kernels.upcast import upcast_if_slow
from hf_lowbit.layers import QuantizedLayer
from hf_lowbit.layers.class_swap import Mixin, add_mixin, get_original_class

from . import call_signature as signature
from .compiled_call import CompiledCall, ContainerOutput, TokenOutput
from .guards import ModuleGuard, find_obstacle, has_gradient_hook, list_captured_names, list_tensor_attributes
from .module_table import ModuleTable
from .offloaded_weights import map_offloaded_weights
from .tracing import compile_call, is_probing

logger = logging.getLogger(__name__)

_MAX_VERSIONS = 4  # such as a model with each of its adapters
_MAX_SIGNATURES = 16
_MAX_SINGLE_USE_VERSIONS = 8  # in a row. After that, a version is traced only when it is used for the second time
_CONTAINER_TYPES = (nn.ModuleList, nn.ModuleDict)
_logged_fallbacks: set[tuple[str, str]] = set()
# Inside `generate`, the versions that were found valid: checking again for every token costs too much.
# It is None whenever the caller's code runs between tokens.
validated_versions: ContextVar[set[Any] | None] = ContextVar("validated_versions", default=None)


class ModuleVersion:
    """The compiled calls of one state of a module."""

    def __init__(self, module: nn.Module) -> None:
        self.guard = ModuleGuard(module)
        self.obstacle = find_obstacle(module)
        self.captured_names = list_captured_names(module)
        self.has_gradient_hook = has_gradient_hook(module)
        self.calls: dict[Any, CompiledCall | str] = {}  # or the reason why a signature cannot be compiled
        self.tensor_attributes: list[tuple[dict[str, Any], str, Tensor, int]] = []
        self.use_count = 0
        self.next_hook_id = RemovableHandle.next_id

    def is_valid(self, module: nn.Module) -> bool:
        validated = validated_versions.get()
        if validated is not None and self in validated and self.next_hook_id == RemovableHandle.next_id:
            return True
        self.next_hook_id = RemovableHandle.next_id
        is_valid = self.guard.is_valid(module) and all(
            attributes.get(name) is tensor and tensor.data_ptr() == address
            for attributes, name, tensor, address in self.tensor_attributes
        )
        if is_valid and validated is not None:
            validated.add(self)
        return is_valid


class ModuleState:
    def __init__(self) -> None:
        self.versions: list[ModuleVersion] = []  # the most recently used first
        self.single_use_count = 0
        self.fallback_reason: str | None = None  # of the last call

    def find_version(self, module: nn.Module) -> ModuleVersion:
        version = next((version for version in self.versions if version.is_valid(module)), None)
        others = [other for other in self.versions if other is not version]
        if version is None:
            self.single_use_count = self.single_use_count + 1 if others and others[0].use_count == 1 else 0
            others = [other for other in others if other.guard.has_same_tensors(module)]
            version = ModuleVersion(module)
        self.versions = [version, *others[: _MAX_VERSIONS - 1]]
        version.use_count += 1
        return version


# A program contains raw addresses, which no copy or pickle of a module may take along.
module_states = ModuleTable[ModuleState]("_lowbit_states")


@cache
def _list_parameter_names(module_class: Any) -> list[str]:
    parameters = list(inspect.signature(module_class.forward).parameters.values())[1:]
    return [each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]


def _log_fallback(class_name: str, reason: str, level: int) -> None:
    """Log once for all reasons that differ only in their numbers."""
    if (key := (class_name, re.sub(r"\d+", "", reason))) not in _logged_fallbacks:
        _logged_fallbacks.add(key)
        logger.log(level, "%s runs eagerly: %s", class_name, reason)


def find_mode_obstacle(module: nn.Module, primary: Tensor) -> str | None:
    """Return which of torch's modes needs eager execution, or None."""
    if module.training:
        return "it is in training mode"
    if not can_bypass_dispatcher(primary) or torch.is_autocast_enabled(primary.device.type):
        return "autograd, autocast or a tracer is recording it"
    if primary.is_cuda and torch.cuda.is_current_stream_capturing():
        return "the caller is capturing a CUDA graph"
    if torch.is_grad_enabled() and any(parameter.requires_grad for parameter in module.parameters()):
        return "gradients are enabled. Call it under torch.no_grad()"
    if torch_modules._global_forward_hooks or torch_modules._global_forward_pre_hooks:
        return "a global forward hook is registered"
    return None


def _has_only_logits(output: Any) -> bool:
    """Whether `logits_to_keep` applies to every tensor of a result."""
    tensors = [item for item in output.items if type(item) is TokenOutput] if type(output) is ContainerOutput else []
    return len(tensors) == 1 and not any(type(item) is ContainerOutput for item in output.items)


class CompiledModuleMixin(Mixin):
    lowbit_fallback_level = logging.INFO
    lowbit_upcasts = False  # in eager execution, to avoid torch's slow 16-bit attention and convolutions

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        # `type(model).from_pretrained` builds an instance of this class to which no runtime is attached yet.
        if torch.compiler.is_compiling() or is_probing.get() or not module_states.is_registered(self):
            return super().forward(*args, **kwargs)
        names = _list_parameter_names(get_original_class(self))
        arguments = dict(zip(names, args, strict=False)) | kwargs if args else kwargs
        state = module_states.get(self) or module_states.setdefault(self, ModuleState())
        primary = signature.find_primary(arguments)
        if primary is None or not primary.numel() or len(arguments) != len(args) + len(kwargs):
            state.fallback_reason = "its first argument is not a batch of tokens"
        elif (reason := find_mode_obstacle(self, primary)) is not None:
            state.fallback_reason = reason
        else:
            try:
                result = self._run_compiled(arguments, len(args), primary)
            except UnsupportedGraphError as error:
                state.fallback_reason = str(error)
                is_expected = any(arguments.get(name) is not None for name in signature.CONTEXT_NAMES)  # before caching
                _log_fallback(
                    type(self).__name__, str(error), logging.INFO if is_expected else self.lowbit_fallback_level
                )
            else:
                state.fallback_reason = None
                return result
        if not self.lowbit_upcasts:
            return super().forward(*args, **kwargs)
        with upcast_if_slow(primary):
            return super().forward(*args, **kwargs)

    def _run_compiled(self, arguments: dict[str, Any], positional_count: int, primary: Tensor) -> Any:
        sequence_count, token_count = primary.shape[:2]
        kept_count = arguments.get("logits_to_keep")
        if type(kept_count) is not int or kept_count == 0:
            compiled = self.find_compiled_call(arguments, positional_count, primary)
            return compiled.run(arguments, sequence_count, token_count, last_only=False)
        compiled = self.find_compiled_call(arguments | {"logits_to_keep": 0}, positional_count, primary)
        if not compiled.reads_logits_to_keep:
            return compiled.run(arguments, sequence_count, token_count, last_only=False)
        if kept_count < token_count and not _has_only_logits(compiled.output):
            raise UnsupportedGraphError("it returns more than the logits that logits_to_keep selects")
        if kept_count < 0 or 1 < kept_count < token_count:
            raise UnsupportedGraphError("logits_to_keep selects some of the tokens")
        return compiled.run(arguments, sequence_count, token_count, last_only=kept_count == 1)

    def find_compiled_call(self, arguments: dict[str, Any], positional_count: int, primary: Tensor) -> CompiledCall:
        """Return the compiled graph for calls like this one, or raise UnsupportedGraphError with the reason."""
        state = module_states.get(self) or module_states.setdefault(self, ModuleState())
        version = state.find_version(self)
        if version.obstacle is not None:
            raise UnsupportedGraphError(version.obstacle)
        if version.has_gradient_hook and torch.is_grad_enabled():
            raise UnsupportedGraphError("gradients are enabled. Call it under torch.no_grad()")
        if not version.captured_names.isdisjoint(output_capturing._active_collector.get() or ()):
            raise UnsupportedGraphError("its model is recording the outputs of its parts")
        if version.use_count == 1 and state.single_use_count >= _MAX_SINGLE_USE_VERSIONS:
            raise UnsupportedGraphError("its attributes change between calls")
        descriptions = {name: signature.describe_argument(name, value, primary) for name, value in arguments.items()}
        key = positional_count, primary.device, *descriptions.items()
        compiled = version.calls.get(key)
        if compiled is None:
            if len(version.calls) >= _MAX_SIGNATURES:
                raise UnsupportedGraphError(f"it was called with over {_MAX_SIGNATURES} kinds of arguments")
            try:
                resident = map_offloaded_weights(self)
                forward = partial(_call_forward, resident, positional_count)
                compiled = compile_call(resident, forward, arguments, descriptions, primary)
            except UnsupportedGraphError as error:
                compiled = str(error)
            else:
                version.tensor_attributes += list_tensor_attributes(self, compiled.external_storages)
            version.calls[key] = compiled
        if isinstance(compiled, str):
            raise UnsupportedGraphError(compiled)
        return compiled

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        module_states.discard(self)  # it would keep the old tensors alive
        return super()._apply(*args, **kwargs)

    def unpatch(self) -> None:
        module_states.unregister(self)
        for name in ("lowbit_fallback_level", "lowbit_upcasts"):
            vars(self).pop(name, None)
        super().unpatch()


def _call_forward(module: Any, positional_count: int, arguments: dict[str, Any]) -> Any:
    items = list(arguments.items())
    positional = [value for _, value in items[:positional_count]]
    return super(CompiledModuleMixin, module).forward(*positional, **dict(items[positional_count:]))


def attach_runtime(root: nn.Module) -> None:
    """Compile each call of `root`. Where a module cannot be compiled, its submodules are."""
    layers = {child for module in root.modules() if isinstance(module, nn.ModuleList) for child in module}
    layers -= {part for layer in layers for part in list(layer.modules())[1:]}
    for module in list(root.modules()):
        if isinstance(module, (*_CONTAINER_TYPES, QuantizedLayer)):
            continue
        if sum(len(each.layouts) for each in module.modules() if isinstance(each, QuantizedLayer)) < 2:
            continue
        settings: dict[str, Any] = {}
        if module in layers:  # a model around compiled layers loses little by running eagerly
            settings["lowbit_fallback_level"] = logging.WARNING
        if "Attention" in type(module).__name__ or any(isinstance(child, nn.Conv1d) for child in module.children()):
            settings["lowbit_upcasts"] = True
        add_mixin(module, CompiledModuleMixin, **settings)
        module_states.register(module)
