"""Detects any change to the modules, configs and code that a graph was traced from."""

import inspect
from collections.abc import Iterable
from functools import partial
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedConfig
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer, LinearAttentionLayer

from .leaves.rope import has_dynamic_frequencies
from .offloaded_weights import has_only_accelerate_forward
from .provenance import Bindings, CodeReport, inspect_class, is_library_code

# The private containers of a module that its `forward` depends on.
_CONTAINERS = ("_modules", "_parameters", "_buffers", "_forward_hooks", "_forward_pre_hooks")
_ROOT_CONTAINERS = _CONTAINERS[:3]  # the root's hooks run around the compiled call
_CACHE_METHODS = {
    DynamicCache: ("update", "update_conv_state", "update_recurrent_state"),
    DynamicLayer: ("update",),
    DynamicSlidingWindowLayer: ("update",),
    LinearAttentionLayer: ("update_conv_state", "update_recurrent_state"),
}


class _Identity:
    """Equal only to one object, whatever that object's `__eq__` does."""

    def __init__(self, value: object) -> None:
        self._value = value

    def __eq__(self, other: object) -> bool:
        return other is self._value


class _AnyTensor:
    """A tensor attribute such as `rope_deltas` may change. `list_tensor_attributes` guards those in a graph."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Tensor)


def _freeze_value(value: Any) -> Any:
    """Copy nested containers, so that `frozen == value` detects in-place edits."""
    if isinstance(value, dict):
        return {key: _freeze_value(item) for key, item in value.items()}
    if type(value) in (list, set):
        return list(map(_freeze_value, value)) if type(value) is list else set(value)
    return _Identity(value) if isinstance(value, Tensor | PreTrainedConfig) else value


def _freeze_attributes(attributes: dict[str, Any]) -> dict[str, Any]:
    return {
        name: _AnyTensor()
        if isinstance(value, Tensor)
        else _freeze_value(value)
        if name in _CONTAINERS or not name.startswith("_") or name == "_active_adapter"
        else value
        for name, value in attributes.items()
    }


def _select_root_attributes(root: nn.Module) -> dict[str, Any]:
    """A callable may refer to `root`, so only its id is kept."""
    return {
        name: id(value) if callable(value) else value
        for name, value in vars(root).items()
        if name in _ROOT_CONTAINERS or not (name.startswith("_") or name in ("forward", "generation_config"))
    }


def _inspect_caches() -> list[CodeReport]:
    return [inspect_class(cls, *names) for cls, names in _CACHE_METHODS.items()]


def _is_foreign_callable(value: Any) -> bool:
    while isinstance(value, partial):
        value = value.func
    value = getattr(value, "__func__", value)
    return callable(value) and not isinstance(value, type | nn.Module) and not is_library_code(value)


def _is_capturing_hook(hook: Any) -> bool:
    return getattr(hook, "__name__", "") == "output_capturing_hook"


def _is_gradient_hook(hook: Any) -> bool:
    """Whether this is the hook of `enable_input_require_grads`, which has no effect under `torch.no_grad`."""
    return getattr(hook, "__name__", "") in (
        "make_inputs_require_grads",
        "make_inputs_require_grad",
    ) and is_library_code(hook)


def has_gradient_hook(root: nn.Module) -> bool:
    return any(_is_gradient_hook(hook) for module in root.modules() for hook in module._forward_hooks.values())


def list_captured_names(root: nn.Module) -> set[str]:
    """Return the kinds of output, such as "hidden_states", that Transformers' hooks record below `root`."""
    hooks = (hook for module in list(root.modules())[1:] for hook in module._forward_hooks.values())
    return {inspect.getclosurevars(hook).nonlocals["key"] for hook in filter(_is_capturing_hook, hooks)}


def find_obstacle(root: nn.Module) -> str | None:
    """Return why `root` must run eagerly whatever its arguments are, or None.

    A graph would skip the side effects of code that is not a library's own, and freeze the variables that it reads.
    """
    for name, module in root.named_modules():
        label = f"{name} ({type(module).__name__})" if name else type(module).__name__
        # Transformers never removes its hooks that record outputs. A trace follows them.
        hooks = [
            hook for hook in module._forward_hooks.values() if not (_is_capturing_hook(hook) or _is_gradient_hook(hook))
        ]
        has_other_forward = "forward" in vars(module) and not has_only_accelerate_forward(module)
        if name and (hooks or module._forward_pre_hooks or has_other_forward):
            return f"{label} has a hook or a replaced forward"
        if vars(module).get("observer") is not None:
            return f"{label} is being observed"
        if module.training and not isinstance(module, nn.Linear | nn.Identity | nn.ModuleDict | nn.ParameterDict):
            return f"{label} is in training mode"
        report = inspect_class(type(module))
        attributes = [key for key in report.attribute_names & vars(module).keys() if key != "forward"]
        if foreign := report.foreign_names + [key for key in attributes if _is_foreign_callable(vars(module)[key])]:
            return f"{label} runs {foreign[0]}, which is not Transformers' own code"
    patched = [name for report in _inspect_caches() for name in report.patched_names]
    return f"the cache's {patched[0]} is patched" if patched else None


def list_tensor_attributes(root: nn.Module, storages: Iterable[int]) -> list[tuple[dict[str, Any], str, Tensor, int]]:
    """Return each plain attribute that is a tensor of one of `storages`, with its module's `vars` and its address."""
    return [
        (vars(module), name, value, value.data_ptr())
        for module in root.modules()
        for name, value in vars(module).items()
        if type(value) is Tensor and value.untyped_storage()._cdata in storages
    ]


class ModuleGuard:
    """The attributes, hooks, children, classes, code, configs and tensor addresses of `root` and its submodules.

    It keeps no reference to `root`. Kernels read tensors in place, so their values may change.
    """

    def __init__(self, root: nn.Module) -> None:
        self._modules = list(root.modules())[1:]
        # These change their own attributes in `forward`, and run eagerly.
        self._stateful_modules = list(filter(has_dynamic_frequencies, self._modules))
        stateless_modules = [module for module in self._modules if module not in self._stateful_modules]
        configs = {id(config): config for module in (root, *self._modules) if (config := vars(module).get("config"))}
        owners = [*stateless_modules, *(config for config in configs.values() if isinstance(config, PreTrainedConfig))]
        self._attributes = list(map(vars, owners))
        self._frozen_attributes = list(map(_freeze_attributes, self._attributes))
        self._root_attributes = _freeze_attributes(_select_root_attributes(root))
        parameters = [
            tensor
            for module in (root, *stateless_modules)
            for tensor in (*module._parameters.values(), *module._buffers.values())
            if tensor is not None
        ]
        self._tensors: list[Any] = [tensor for tensor in parameters if type(tensor) in (Tensor, nn.Parameter)]
        self._packed_weights: list[Any] = [tensor for tensor in parameters if hasattr(tensor, "weight_storage")]
        self._state = self._read_state(root)
        self._retained = [tensor.weight_storage.weight for tensor in self._packed_weights]  # they are compared by id
        classes = {type(root), *map(type, self._modules)}
        self._bindings = Bindings([*map(inspect_class, classes), *_inspect_caches()])

    def _read_state(self, root: nn.Module) -> tuple[object, ...]:
        return (
            type(root),
            list(map(type, self._modules)),
            list(map(Tensor.data_ptr, self._tensors)),
            # A weight that was made trainable has become a plain parameter in place.
            [id(tensor.weight_storage.weight) for tensor in self._packed_weights if type(tensor) is not nn.Parameter],
            [
                (*module._forward_hooks, *module._forward_pre_hooks, vars(module).get("forward"), module.rope_type)
                for module in self._stateful_modules
            ],
        )

    def has_same_tensors(self, root: nn.Module) -> bool:
        """If not, this guard can never be valid again, and keeps memory alive."""
        return self._state[2:4] == self._read_state(root)[2:4]

    def is_valid(self, root: nn.Module) -> bool:
        try:
            return (
                self._frozen_attributes == self._attributes
                and self._root_attributes == _select_root_attributes(root)
                and self._state == self._read_state(root)
                and self._bindings.are_unchanged()
            )
        except (RuntimeError, ValueError):  # a number was replaced by an array, whose comparison has no truth value
            return False
