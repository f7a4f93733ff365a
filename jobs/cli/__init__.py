"""Train style vectors for a frozen language model, and steer it with them."""

import argparse
import sys
from collections.abc import Sequence
from importlib import import_module

from jobs import __version__
from jobs.cli.console import ReaderGone, logging_to_stderr, standard_streams
from jobs.work.signals import EXIT_BAD_INPUT, EXIT_STOPPED, Stopped
from steering.errors import InputError
from steering.files import explaining_file_errors

COMMANDS = (
    "train",
    "activations",
    "aggregate",
    "refine",
    "compare",
    "run",
    "layers",
    "generate",
    "chat",
    "export",
    "status",
    "results",
    "submit",
    "data",
)


def build_parser() -> tuple[argparse.ArgumentParser, dict[str, argparse.ArgumentParser]]:
    """The whole parser, and each command's own. Abbreviations are off, since a later flag could make one ambiguous."""
    parser = argparse.ArgumentParser(prog="stylevec", description=__doc__, allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"stylevec {__version__}")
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
    parser, _ = build_parser()
    args, unknown = parser.parse_known_args(argv)
    if hasattr(args, "passed_on"):
        args.passed_on = unknown
    elif unknown:
        parser.error(f"unrecognized arguments: {' '.join(unknown)}")
    args.argv = list(argv)
    return args


def main(argv: Sequence[str] | None = None) -> int:
    with standard_streams(), logging_to_stderr():
        try:
            with explaining_file_errors():
                try:
                    args = parse(sys.argv[1:] if argv is None else argv)
                    args.function(args)
                finally:
                    sys.stdout.flush()
        except ReaderGone:  # a command prints only when its work is done, or when printing is its work
            pass
        except Stopped as stop:
            if not stop.is_logged:
                print(stop, file=sys.stderr)
            return EXIT_STOPPED
        except KeyboardInterrupt:
            return 130
        except (InputError, ChildProcessError) as error:
            print(f"error: {error}", file=sys.stderr)
            return EXIT_BAD_INPUT if isinstance(error, InputError) else 1
    return 0
