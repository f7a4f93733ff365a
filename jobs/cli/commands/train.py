"""Train a vector for each sentence, filter them, and aggregate them into style vectors.

The same command resumes a run. On an existing run, a flag that is left out takes the run's value.
"""

from argparse import ArgumentParser, Namespace

from jobs.cli.flags import add_job_flags, add_training_flags
from jobs.work.signals import exiting_on_signal


def add_arguments(parser: ArgumentParser) -> None:
    add_job_flags(parser)
    add_training_flags(parser)


@exiting_on_signal()
def run(args: Namespace) -> int:
    from jobs.work.job import run_job
    from jobs.work.stages import complete

    return run_job(args, lambda job: complete(job, trains=True, records=False))
