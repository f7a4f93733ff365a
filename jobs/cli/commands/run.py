"""Train, record activations and compare: from labelled sentences to a report.

The same command resumes. On an existing run, a flag that is left out takes the run's value.
"""

import logging
import shlex
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from typing import TYPE_CHECKING

from jobs.cli.commands.compare import add_comparison_flags, check
from jobs.cli.flags import add_job_flags, add_recording_flags, add_training_flags
from jobs.work.signals import exiting_on_signal
from steering.errors import InputError

if TYPE_CHECKING:
    from jobs.work.job import Job

log = logging.getLogger(__name__)

# A run takes a flag's presence in `args` to mean that its stage is wanted.
FLAGS_BY_METHOD = {"trained": ("max_loss", "max_steps"), "activation": ("pooling", "activation_limit")}


def add_arguments(parser: ArgumentParser) -> None:
    add_job_flags(parser)
    parser.add_argument(
        "--methods",
        type=_methods,
        default=list(FLAGS_BY_METHOD),
        metavar="M,M",
        help="`activation` alone skips training (default: trained,activation)",
    )
    add_training_flags(parser)
    add_recording_flags(parser)
    add_comparison_flags(parser)


def drop_unused_flags(args: Namespace) -> None:
    """Those of a method that --methods leaves out."""
    for method in FLAGS_BY_METHOD.keys() - args.methods:
        for name in FLAGS_BY_METHOD[method]:
            if vars(args).pop(name) is not None and not args.config:  # one file serves every command
                flag = "--" + name.replace("_", "-")
                raise InputError(f"{flag} is for the {method} method. Add that to --methods, or leave {flag} out.")


@exiting_on_signal()
def run(args: Namespace) -> int:
    from jobs.work.job import run_job

    drop_unused_flags(args)
    check(args)
    return run_job(args, _work)


def _work(job: "Job") -> None:
    from jobs.compare.comparison import compare
    from jobs.compare.protocol import Protocol
    from jobs.work.stages import complete

    args = job.args
    Protocol.checked(job.run, args)  # the classes are known only now
    is_last = complete(job, trains="trained" in args.methods, records="activation" in args.methods)
    if args.zero3:
        if job.is_first:
            command = shlex.join(["stylevec", "compare", str(args.out), "--device-map", "auto"])
            log.info(
                "A sharded model is not compared. Go on with this, and any flags for the comparison:\n  %s", command
            )
    elif is_last:
        compare(job.run, args, lambda: job.lm)


def _methods(text: str) -> list[str]:
    if not set(methods := text.split(",")) <= FLAGS_BY_METHOD.keys():
        raise ArgumentTypeError(f"{text!r} is not trained, activation or trained,activation")
    return methods
