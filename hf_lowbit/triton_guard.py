"""Hides a Triton that fails to import. PyTorch tolerates only ImportError, so no Transformers model would load."""

import importlib
import sys
import warnings
from typing import Any

# The modules that import Triton, or cache whether it is installed.
_TRITON_USERS = ("torch._dynamo", "transformers.modeling_utils")


class TritonGuard:
    """An import finder that finds nothing. It tests Triton once, just before one of `_TRITON_USERS` is imported."""

    has_run = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> None:
        if name in _TRITON_USERS and not self.has_run:
            self.has_run = True
            _hide_broken_triton()


def _hide_broken_triton() -> None:
    try:
        importlib.import_module("triton").language  # noqa: B018
    except ImportError:
        pass
    except Exception as error:
        warnings.warn(f"Triton is broken, so hf-lowbit treats it as not installed: {error!r}", stacklevel=1)
        sys.modules["triton"] = None  # type: ignore[assignment]


sys.meta_path.insert(0, TritonGuard())
