"""A table keyed by modules, whose values may refer to their keys without keeping them alive."""

from typing import Any
from weakref import WeakKeyDictionary

from torch import nn


class _Entries(WeakKeyDictionary[nn.Module, Any]):
    """Of one module and its shallow copies. A deep copy or a pickle is empty."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _Entries, ()

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Entries":
        return _Entries()


class ModuleTable[T]:
    """Each module owns its entry. In a global `WeakKeyDictionary`, a value that reaches its key is never freed."""

    def __init__(self, attribute_name: str) -> None:
        self._name = attribute_name

    def register(self, module: nn.Module) -> None:
        """Add the attribute in advance, so that a guard does not see a change when the first value is stored."""
        vars(module).setdefault(self._name, _Entries())

    def is_registered(self, module: nn.Module) -> bool:
        return self._name in vars(module)

    def unregister(self, module: nn.Module) -> None:
        vars(module).pop(self._name, None)

    def get(self, module: nn.Module) -> T | None:
        entries = vars(module).get(self._name)
        return None if entries is None else entries.get(module)

    def setdefault(self, module: nn.Module, value: T) -> T:
        self.register(module)
        return vars(module)[self._name].setdefault(module, value)

    def discard(self, module: nn.Module) -> None:
        vars(module).get(self._name, {}).pop(module, None)

    def __getitem__(self, module: nn.Module) -> T:
        return vars(module)[self._name][module]

    def __contains__(self, module: nn.Module) -> bool:
        return self.get(module) is not None
