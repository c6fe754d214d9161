"""Writing to a terminal."""

import json
import sys
from typing import Any

from hf_lowbit.reporting import escape_unprintable


def print_error(message: str) -> None:
    print(f"hf-lowbit: error: {escape_unprintable(' '.join(message.split()))}", file=sys.stderr)


def print_status(message: str) -> None:
    print(escape_unprintable(message), file=sys.stderr)


def print_json(value: Any) -> None:
    print(json.dumps(value, allow_nan=False), flush=True)
