"""Run a command as a SLURM job that requeues itself until it is finished.

Give sbatch's options, then `--`, then train, activations, compare or run with its flags. Options that are not listed
here go to sbatch as they are. The script and the job's logs are kept in RUN/slurm.
"""

from argparse import ArgumentParser, Namespace

from jobs.slurm.options import add_sbatch_options


def add_arguments(parser: ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] [sbatch options] -- COMMAND ..."
    parser.set_defaults(passed_on=[])
    add = parser.add_argument
    add("--setup", action="append", default=[], metavar="LINE", help="a shell line to run first, such as `module load`")
    add("--max-requeues", type=int, default=100, metavar="N", help="give up after so many restarts (default: 100)")
    add("--dry-run", action="store_true", help="check the command and print the script; write and submit nothing")
    add_sbatch_options(parser)


def run(args: Namespace) -> None:
    from jobs.slurm.submission import submit

    submit(args)
