"""Train a vector for each sentence, filter them, and aggregate them into style vectors.

The same command resumes a run. On an existing run, a flag that is left out takes the run's value.
"""

from argparse import ArgumentParser, Namespace

from jobs import api
from jobs.cli.flags import add_flags
from jobs.cli.summary import print_summary
from jobs.settings import TrainSettings
from jobs.work.signals import exiting_on_signal


def add_arguments(parser: ArgumentParser) -> None:
    add_flags(parser, TrainSettings, config=True)


@exiting_on_signal()
def run(args: Namespace) -> None:
    print_summary(api.train(**args.given))
