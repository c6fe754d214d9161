"""Detecting monkey patches of the code that a compiled graph replaces, whether applied before or after loading."""

import dis
import inspect
import sys
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from operator import call, is_
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

from transformers.utils.generic import GeneralInterface

_LIBRARIES = {"transformers", "torch", "peft", "hf_lowbit", "kernels", "numpy", *sys.stdlib_module_names}
# Global names are resolved recursively in the functions of these modules.
_TRAVERSED_MODULES = (
    "transformers.models.",
    "transformers.activations",
    "peft.tuners.",
    "transformers.masking_utils",
    "transformers.integrations.sdpa_attention",
    "transformers.generation.",
    "torch.nn.modules.activation",
    "torch.nn.modules.normalization",
)
_MAX_CACHED_REPORTS = 512
_reports: dict[tuple[type, tuple[str, ...]], "CodeReport"] = {}


class Bindings:
    """The values of some names, each with a function that reads the name again."""

    def __init__(self, reports: Iterable["CodeReport"] = ()) -> None:
        self.entries: dict[tuple[int, str], tuple[Callable[[], Any], Any]] = {}
        for report in reports:
            self.entries.update(report.bindings.entries)
        self._getters = [getter for getter, _ in self.entries.values()]
        self._values = [value for _, value in self.entries.values()]

    def record(self, owner: object, name: str, getter: Callable[[], Any]) -> Any:
        value = getter()
        if (id(owner), name) not in self.entries:
            self.entries[id(owner), name] = getter, value
            self._getters.append(getter)
            self._values.append(value)
        return value

    def are_unchanged(self) -> bool:
        return all(map(is_, map(call, self._getters), self._values))


class CodeReport:
    """The code that is reachable from some methods of a class."""

    def __init__(self, cls: type, method_names: tuple[str, ...]) -> None:
        self.bindings = Bindings()
        self.patched_names: list[str] = []
        self.foreign_names: list[str] = []  # those patches whose code is in no library that a trace may follow
        self.method_names: set[str] = set()
        self.attribute_names: set[str] = set()  # every name that the methods use
        self._class = cls
        self._visited: set[FunctionType] = set()
        for name in method_names:
            self._visit_method(name)

    def is_unpatched(self, instance: object) -> bool:
        """Also False if an attribute of `instance` shadows a method other than `forward`."""
        return not self.patched_names and self.method_names.intersection(vars(instance)) <= {"forward"}

    def _visit_method(self, name: str) -> None:
        if name in self.method_names:
            return
        self.method_names.add(name)
        for base in self._class.__mro__[:-1]:
            member = self.bindings.record(base, name, partial(vars(base).get, name))
            if isinstance(member, staticmethod | classmethod):
                member = member.__func__
            if member is None:
                continue
            if "_lowbit_base" in vars(
                base
            ):  # `add_mixin` copied a mixin's method here, with a misleading `__wrapped__`
                if not is_library_code(member):
                    self.patched_names.append(name)
                    self.foreign_names.append(name)
                continue
            self._visit_callable(member, name, base.__module__, is_method=True)
            if not base.__module__.startswith("hf_lowbit."):  # a mixin also calls the method that it overrides
                break

    def _visit_callable(self, value: Any, name: str, referrer: str, is_method: bool = False) -> None:
        value = _unwrap_hub_kernel(value)
        while True:
            module_name = _get_module_name(value)
            if not is_library_code(value):
                self.patched_names.append(name)
                self.foreign_names.append(name)
                return
            if module_name.startswith("hf_lowbit.") or not hasattr(value, "__wrapped__"):
                break
            value = value.__wrapped__
        is_modeling_code = module_name.startswith("transformers.models.")
        # Another function of the same libraries is a patch too. `nn.Module` defines its own methods under aliases.
        is_renamed = value.__name__ != name and module_name != "torch.nn.modules.module"
        if is_renamed or (is_modeling_code and module_name != referrer):
            self.patched_names.append(name)
        if type(value) is FunctionType and value not in self._visited:
            self._visited.add(value)
            if module_name.startswith(_TRAVERSED_MODULES) or (
                is_method and module_name.startswith("hf_lowbit.layers.")
            ):
                self._visit_function(value, module_name, is_method)

    def _visit_function(self, function: FunctionType, module_name: str, is_method: bool) -> None:
        codes = list(_iterate_code(function.__code__))
        names = {name for code in codes for name in code.co_names}
        if is_method:
            self.attribute_names |= names
            for name in names:
                member = inspect.getattr_static(self._class, name, None)
                is_function = callable(member) or isinstance(member, classmethod)
                if is_function and not isinstance(member, type) and not name.startswith("__"):
                    self._visit_method(name)
        if not module_name.startswith("hf_lowbit."):
            global_names = {name for code in codes for name in _list_global_names(code)}
            self._visit_namespace(sys.modules[module_name], global_names, names, set())

    def _visit_namespace(
        self, module: ModuleType, names: set[str], attribute_names: set[str], visited: set[ModuleType]
    ) -> None:
        """Visit `names` in `module`, and `attribute_names` in those of torch's modules that they refer to."""
        visited.add(module)
        namespace = vars(module)
        for name in names & namespace.keys():
            value = namespace[name]
            if isinstance(value, ModuleType):
                if value.__name__ in ("torch", "torch.nn", "torch.nn.functional") and value not in visited:
                    self._visit_namespace(value, attribute_names, attribute_names, visited)
            elif isinstance(value, GeneralInterface):
                self.bindings.record(module, name, partial(namespace.get, name))
                self._visit_registry(value)
            elif callable(value) and type(value).__module__ != "typing":
                self.bindings.record(module, name, partial(namespace.get, name))
                if type(value).__module__ == "transformers.activations":  # such as `gelu`, which is a module
                    self._visit_callable(type(value).forward, "forward", "")
                elif not isinstance(value, type):
                    self._visit_callable(value, name, module.__name__)
                elif name.endswith("Cache") and value.__name__ != name:
                    self.patched_names.append(name)

    def _visit_registry(self, registry: GeneralInterface) -> None:
        for key in ("sdpa", "eager"):
            for mapping in (registry._local_mapping, registry._global_mapping):
                function = self.bindings.record(mapping, key, partial(mapping.get, key))
                if function is not None:
                    is_mask = "Mask" in type(registry).__name__
                    self._visit_callable(function, f"{key}_mask" if is_mask else f"{key}_attention_forward", "")


def inspect_class(cls: type, *method_names: str) -> CodeReport:
    """Return the up-to-date report for `method_names`, by default those that a call of a module runs."""
    key = cls, method_names or ("__call__", "forward")
    report = _reports.get(key)
    if report is None or not report.bindings.are_unchanged():
        if len(_reports) >= _MAX_CACHED_REPORTS:
            _reports.clear()
        report = CodeReport(*key)
        _reports[key] = report
    return report


def is_unpatched(instance: object, *method_names: str) -> bool:
    return inspect_class(type(instance), *method_names).is_unpatched(instance)


def _unwrap_hub_kernel(value: Any) -> Any:
    """The `kernels` package wraps a function in a module, which can dispatch to an equivalent kernel from the Hub."""
    if _get_module_name(getattr(type(value), "forward", None)).startswith("kernels."):
        return inspect.getclosurevars(type(value).forward).nonlocals.get("func")
    return value


def unwrap_function(value: Any) -> Any:
    """Return the function under the decorators of `value`."""
    while (inner := inspect.unwrap(_unwrap_hub_kernel(value))) is not value:
        value = inner
    return value


def _get_module_name(value: Any) -> str:
    """The module that defines a callable. `functools.wraps` copies `__module__`, but not `__globals__`."""
    if type(value) is FunctionType:
        return value.__globals__.get("__name__", "")
    if type(value) is BuiltinFunctionType:
        return "builtins"
    return "functools" if type(value).__name__ == "_lru_cache_wrapper" else ""


def is_library_code(value: Any) -> bool:
    return _get_module_name(value).partition(".")[0] in _LIBRARIES


def _list_global_names(code: CodeType) -> list[str]:
    """Ten times as fast as `dis.get_instructions`. Of over 128 names, it may also return some that are attributes."""
    opcode = dis.opmap["LOAD_GLOBAL"]
    indices = {
        argument >> 1 for op, argument in zip(code.co_code[::2], code.co_code[1::2], strict=True) if op == opcode
    }
    return [name for index, name in enumerate(code.co_names) if index % 128 in indices]


def _iterate_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iterate_code(constant)
