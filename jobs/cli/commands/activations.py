"""Average the model's activations into style vectors.

With no DATA, it records an existing run's own sentences. The same command resumes.
"""

from argparse import ArgumentParser, Namespace

from jobs.cli.flags import add_job_flags, add_recording_flags
from jobs.work.signals import exiting_on_signal


def add_arguments(parser: ArgumentParser) -> None:
    add_job_flags(parser)
    add_recording_flags(parser)


@exiting_on_signal()
def run(args: Namespace) -> int:
    from jobs.work.job import run_job
    from jobs.work.stages import complete

    return run_job(args, lambda job: complete(job, trains=False, records=True))
