"""Detects the MoE routers of any model."""

import re

from torch import nn

from hf_lowbit.module_patterns import join_name

_ROUTER_CLASS = re.compile(r"Router|Top[kK]Gat|Mo[eE]Gate(?!d)")
_ROUTER_NAMES = ("gate", "router", "wg", "shared_expert_gate", "shared_experts_gate")


def find_routers(model: nn.Module) -> list[str]:
    """Return the names of routers and their submodules. They are small, and an error in one selects other experts."""
    names: list[str] = []
    for parent_name, parent in model.named_modules():
        has_experts = any("expert" in name for name in parent._modules)
        for name, child in parent.named_children():
            if _ROUTER_CLASS.search(type(child).__name__) or (has_experts and name in _ROUTER_NAMES):
                prefix = join_name(parent_name, name)
                names += [module_name for module_name, _ in child.named_modules(prefix=prefix)]
    return names
