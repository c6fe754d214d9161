"""Wraps a library's function in every module that has imported it by name."""

import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from wrapt import FunctionWrapper


def wrap_imported_function(function: Callable[..., Any], wrapper: Callable[..., Any]) -> None:
    """Rebind each module-level reference to `function`. `wrapper` takes `(original, instance, args, kwargs)`."""
    wrapped_function = FunctionWrapper(function, wrapper)
    for module in list(sys.modules.values()):
        if issubclass(type(module), ModuleType):
            namespace = object.__getattribute__(module, "__dict__")  # `vars` would execute a lazy module
            if namespace.get(function.__name__) is function:
                namespace[function.__name__] = wrapped_function
