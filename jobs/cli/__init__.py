"""The `stylevec` command. Its modules import torch only inside functions, so that `--help` answers at once."""

import argparse
import atexit
import gc
import sys
from collections.abc import Callable, Sequence
from functools import partial

from jobs import __version__
from jobs.cli import data, export, generating, layers, runs, score, submit, vectors
from jobs.cli.console import ReaderGone, logging_to_stderr, standard_streams
from jobs.cli.flags import add_flags
from jobs.settings import (
    ActivationSettings,
    AggregateSettings,
    CompareSettings,
    RefineSettings,
    RunSettings,
    TrainSettings,
)
from jobs.work.signals import EXIT_BAD_INPUT, EXIT_STOPPED, Stopped
from steering.errors import InputError
from steering.files import explaining_file_errors

DESCRIPTION = "Train style vectors for a frozen language model, and steer it with them."
# Each key is a command: the function's name is the command's, and its docstring is the help. The value adds its flags.
COMMANDS: dict[Callable[[argparse.Namespace], None], Callable[[argparse.ArgumentParser], None]] = {
    runs.train: partial(add_flags, kind=TrainSettings, config=True),
    runs.activations: partial(add_flags, kind=ActivationSettings, config=True),
    runs.aggregate: partial(add_flags, kind=AggregateSettings),
    runs.refine: partial(add_flags, kind=RefineSettings, config=True),
    runs.compare: partial(add_flags, kind=CompareSettings, config=True),
    runs.run: partial(add_flags, kind=RunSettings, config=True),
    layers.layers: layers.add_layers_flags,
    score.score: score.add_score_flags,
    generating.generate: generating.add_generate_flags,
    generating.chat: generating.add_steering_flags,
    vectors.info: vectors.add_info_flags,
    export.export: export.add_export_flags,
    runs.status: runs.add_status_flags,
    runs.results: runs.add_results_flags,
    submit.submit: submit.add_submit_flags,
    data.data: data.add_data_flags,
}


def build_parser() -> argparse.ArgumentParser:
    """Return the parser for all commands. Abbreviations are off, since a later flag could make one ambiguous."""
    parser = argparse.ArgumentParser(prog="stylevec", description=DESCRIPTION, allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"stylevec {__version__}")
    subparsers = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for command, add_command_flags in COMMANDS.items():
        description = command.__doc__ or ""
        summary = description.partition("\n")[0]
        subparser = subparsers.add_parser(command.__name__, help=summary, description=description, allow_abbrev=False)
        add_command_flags(subparser)
        subparser.set_defaults(function=command)
    return parser


def parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = build_parser()
    args, unknown = parser.parse_known_args(argv)
    if hasattr(args, "passed_on"):  # `submit` passes unknown options on to sbatch
        args.passed_on = unknown
    elif unknown:
        parser.error(f"unrecognized arguments: {' '.join(unknown)}")
    args.argv = list(argv)
    return args


def main(argv: Sequence[str] | None = None) -> int:
    young_threshold, middle_threshold, _ = gc.get_threshold()
    # Full collections would take a seventh of the time to start, so they are made rare.
    gc.set_threshold(young_threshold, middle_threshold, 1000)
    atexit.register(gc.freeze)  # Nor does Python walk all of torch's objects again as it exits.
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
