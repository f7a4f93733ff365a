"""Filter and aggregate a run's stored vectors again, with no model."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from jobs.cli.flags import positive_float


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("run", type=Path, metavar="RUN", help="a run's folder, finished or not")
    parser.add_argument("--max-loss", type=positive_float, metavar="X", help="keep loss < X (default: the run's limit)")


def run(args: Namespace) -> None:
    from jobs.cli.summary import print_summary
    from jobs.run.folder import Run
    from jobs.run.styles import aggregate

    folder = Run.open(args.run)
    print_summary(folder, aggregate(folder, args.max_loss), args.max_loss)
