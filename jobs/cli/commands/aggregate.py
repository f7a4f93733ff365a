"""Filter and aggregate a run's stored vectors again, with no model."""

from argparse import ArgumentParser, Namespace

from jobs import api
from jobs.cli.flags import add_flags
from jobs.cli.summary import print_summary
from jobs.settings import AggregateSettings


def add_arguments(parser: ArgumentParser) -> None:
    add_flags(parser, AggregateSettings)


def run(args: Namespace) -> None:
    print_summary(api.aggregate(**args.given))
