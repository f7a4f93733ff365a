"""Average the model's activations into style vectors.

With no DATA, it records an existing run's own sentences. The same command resumes.
"""

from argparse import ArgumentParser, Namespace

from jobs import api
from jobs.cli.flags import add_flags
from jobs.cli.summary import print_summary
from jobs.settings import ActivationSettings
from jobs.work.signals import exiting_on_signal


def add_arguments(parser: ArgumentParser) -> None:
    add_flags(parser, ActivationSettings, config=True)


@exiting_on_signal()
def run(args: Namespace) -> None:
    print_summary(api.activations(**args.given))
