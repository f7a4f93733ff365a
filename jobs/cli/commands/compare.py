"""Compare a run's style vectors, recommend a strength for each, and write a report.

The same command resumes, and answers that were generated before are used again.
"""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from jobs import api
from jobs.cli.flags import add_flags
from jobs.settings import CompareSettings
from jobs.work.signals import exiting_on_signal


def add_arguments(parser: ArgumentParser) -> None:
    add_flags(parser, CompareSettings, config=True)


@exiting_on_signal()
def run(args: Namespace) -> None:
    from jobs.cli.comparison_summary import comparison_summary

    print(comparison_summary(Path(args.given["run"]).expanduser(), api.compare(**args.given)))
