"""`submit`: a command as a SLURM job."""

from argparse import ArgumentParser, Namespace
from dataclasses import fields

from jobs.cli.flags import add_flags, flag_type
from jobs.settings import ActivationSettings, CompareSettings, RefineSettings, RunSettings, TrainSettings
from jobs.settings.config import settings_from
from jobs.settings.grid import grid_from
from jobs.slurm.options import DEFAULT_WARNING, SlurmSettings, Submittable, array, warning_signal
from steering.errors import InputError

KINDS: dict[str, type[Submittable]] = {
    kind.command: kind for kind in (TrainSettings, ActivationSettings, RefineSettings, CompareSettings, RunSettings)
}


def add_submit_flags(parser: ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] [sbatch options] -- COMMAND ..."
    parser.set_defaults(passed_on=[])
    add = parser.add_argument
    add("--setup", action="append", default=[], metavar="LINE", help="a shell line to run first, such as `module load`")
    add("--apptainer", metavar="IMAGE", help="run each worker in this image, which has stylevec on its PATH")
    add("--max-requeues", type=int, default=100, metavar="N", help="give up after so many restarts (default: 100)")
    add("--dry-run", action="store_true", help="check the command and print the script; write and submit nothing")
    add = parser.add_argument_group("sbatch's own").add_argument
    add("-p", "--partition", metavar="NAME")
    add("-A", "--account", metavar="NAME")
    add("-t", "--time", metavar="TIME", help="of one round: MINUTES, H:MM:SS or DAYS-H")
    add("-N", "--nodes", metavar="N")
    add("--mem", metavar="SIZE", help="for each node, such as 64G")
    add("--gpus-per-node", metavar="[TYPE:]N", help="each GPU gets a worker, as with the next two")
    add("-G", "--gpus", metavar="[TYPE:]N")
    add("--gres", metavar="gpu[:TYPE]:N")
    add("-n", "--ntasks", metavar="N", help="workers (default: one for each GPU, or else for each node)")
    add("--ntasks-per-node", metavar="N")
    add("-a", "--array", type=flag_type(array), metavar="0-N[%K]", help="a shard, or a share of a grid, for each index")
    add(
        "--signal",
        type=flag_type(warning_signal),
        default=DEFAULT_WARNING,
        metavar="NAME[@SECONDS]",
        help="the warning before the time limit: USR1 or USR2 (default: {}@{})".format(*DEFAULT_WARNING),
    )
    add("-o", "--output", metavar="PATTERN", help="the log (default: RUN/slurm/JOB.log)")


def submit(args: Namespace) -> None:
    """Run a command as a SLURM job that requeues itself until it is finished.

    Give sbatch's options, then `--`, then train, activations, refine, compare or run with its flags. Options that are
    not listed here go to sbatch as they are. The script and the job's logs are kept in RUN/slurm.
    """
    from jobs.slurm.submission import dry_run, submit

    command_line = _command_after_dashes(args.argv)
    # argparse left the job's command unparsed too, at the end of `passed_on`.
    args.passed_on = [word for word in args.passed_on[: -len(command_line)] if word != "--"]
    if args.passed_on and not args.passed_on[0].startswith("-"):
        raise InputError(f"{args.passed_on[0]!r} is no option of sbatch. The job's own words go after `--`.")

    command, *job_flags = command_line
    kind = KINDS[command]
    parser = ArgumentParser(f"stylevec {command}", allow_abbrev=False)
    add_flags(parser, kind, config=True)
    typed_values = parser.parse_args(job_flags).given
    grid = grid_from(kind, **typed_values) if issubclass(kind, TrainSettings | ActivationSettings) else []
    job = grid or settings_from(kind, **typed_values)

    slurm = SlurmSettings(**{field.name: getattr(args, field.name) for field in fields(SlurmSettings)})
    if args.dry_run:
        print(dry_run(slurm, job), end="")
    else:
        job_id = submit(slurm, job)
        print(f"Submitted batch job {job_id}")


def _command_after_dashes(argv: list[str]) -> list[str]:
    """Return the job's command with its flags, which follow `--`."""
    command_line = argv[argv.index("--") + 1 :] if "--" in argv else []
    if not command_line or command_line[0] not in KINDS:
        raise InputError(
            f"Put `--` after sbatch's options, and then one of {', '.join(KINDS)}. "
            "For example: stylevec submit --time 30 -- train DATA --out RUN"
        )
    return command_line
