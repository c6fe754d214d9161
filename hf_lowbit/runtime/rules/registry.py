"""The table of rules. A rule takes the tracer, the results and the arguments of an ATen operation."""

from collections.abc import Callable
from typing import Any

from hf_lowbit.kernels.ir import UnsupportedGraphError

from ..graph_builder import Codes

type Rule = Callable[..., Codes | list[Codes]]

_RULES: dict[str, Rule] = {}


def find_rule(func: Any, is_complex: bool) -> Rule:
    """An operation in place has the rule of its functional form."""
    name = func._schema.name.partition("::")[2]
    name = f"complex_{name}" if is_complex else name
    if (rule := _RULES.get(name) or _RULES.get(name.removesuffix("_"))) is None:
        raise UnsupportedGraphError("it has no native kernel")
    return rule


def register_rule[T: Rule](*names: str) -> Callable[[T], T]:
    def register_names(rule: T) -> T:
        _RULES.update(dict.fromkeys(names, rule))
        return rule

    return register_names


def require_support(condition: object, reason: str) -> None:
    if not condition:
        raise UnsupportedGraphError(reason)
