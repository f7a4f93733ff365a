"""Train style vectors for a frozen language model, and steer it with them."""

import argparse
import errno
import os
import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.metadata import version

from jobs.cli.config import apply_config
from jobs.cli.console import logging_to_stderr
from jobs.work.signals import EXIT_STOPPED, STOPPED_MESSAGE, Stopped
from steering.errors import InputError

COMMANDS = (
    "train",
    "activations",
    "aggregate",
    "compare",
    "run",
    "layers",
    "generate",
    "export",
    "status",
    "submit",
    "data",
)
EXIT_BAD_INPUT = 2


def build_parser() -> tuple[argparse.ArgumentParser, dict[str, argparse.ArgumentParser]]:
    """The whole parser, and each command's own. Abbreviations are off, since a later flag could make one ambiguous."""
    parser = argparse.ArgumentParser(prog="stylevec", description=__doc__, allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"stylevec {version('stylevec')}")
    subparsers = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    commands = {}
    for name in COMMANDS:
        module = import_module(f"jobs.cli.commands.{name}")
        summary = (module.__doc__ or "").partition("\n")[0]
        commands[name] = subparsers.add_parser(name, help=summary, description=module.__doc__, allow_abbrev=False)
        module.add_arguments(commands[name])
        commands[name].set_defaults(function=module.run)
    return parser, commands


def parse(argv: Sequence[str]) -> argparse.Namespace:
    parser, commands = build_parser()
    args, unknown = parser.parse_known_args(argv)
    if hasattr(args, "passed_on"):
        args.passed_on = unknown
    elif unknown:
        parser.error(f"unrecognized arguments: {' '.join(unknown)}")
    if getattr(args, "config", None):
        apply_config(args.config, commands[args.command], commands.values())
        args = parser.parse_args(argv)
    args.argv = list(argv)
    return args


def main(argv: Sequence[str] | None = None) -> int:
    try:
        with logging_to_stderr():
            args = parse(sys.argv[1:] if argv is None else argv)
            status = args.function(args) or 0
            sys.stdout.flush()
            return status
    except Stopped:
        print(STOPPED_MESSAGE, file=sys.stderr)
        return EXIT_STOPPED
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except InputError as error:
        print(f"error: {error}", file=sys.stderr)
    except OSError as error:
        if error.filename is None:
            raise
        is_full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        cure = "What was saved is whole: make room" if is_full else "Check the path and its permissions"
        print(f"error: {error.strerror}: {error.filename}. {cure}, and give the same command again.", file=sys.stderr)
    return EXIT_BAD_INPUT
