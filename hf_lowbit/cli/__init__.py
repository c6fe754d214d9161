"""The `hf-lowbit` command. Results go to stdout; progress, status messages and errors go to stderr."""

import argparse
import os
import sys
from collections.abc import Sequence
from importlib.metadata import version
from typing import NoReturn

from transformers.utils import logging

from . import chat, compare, inspect, quantize
from .output import print_error

_COMMANDS = {"quantize": quantize, "chat": chat, "inspect": inspect, "compare": compare}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        print_error(f"{message} (see `{self.prog} --help`)")
        self.exit(2)


def _build_parser() -> argparse.ArgumentParser:
    parser = _Parser("hf-lowbit", description="Make Transformers models smaller and faster, with low-bit weights.")
    parser.add_argument("--version", action="store_true", help="show the version and exit")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")
    for name, module in _COMMANDS.items():
        text = module.__doc__ or ""
        command = commands.add_parser(
            name, help=text.partition("\n")[0], description=text, formatter_class=argparse.RawDescriptionHelpFormatter
        )
        module.add_arguments(command)
        add = command.add_argument_group("output").add_argument
        add("--json", action="store_true", help="print the result as JSON")
        add("--quiet", action="store_true", help="show no progress bars")
        add("--traceback", action="store_true", help="on an error, show where it was raised")
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _build_parser()
    options = parser.parse_args(arguments)
    if options.version or options.command is None:
        print(f"hf-lowbit {version('hf-lowbit')}" if options.version else parser.format_help().rstrip())
        return 0
    if options.quiet:
        logging.disable_progress_bar()
    try:
        _COMMANDS[options.command].run_command(options)
        sys.stdout.flush()
    except KeyboardInterrupt:
        print_error("interrupted")
        return 130
    except BrokenPipeError:  # the reader, such as `head`, closed the pipe
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except Exception as error:
        if options.traceback:
            raise
        print_error(str(error) if isinstance(error, ValueError | OSError) else f"{type(error).__name__}: {error}")
        return 1
    return 0
