"""`stylevec submit`: every check that can be made now, the cheapest first, so that no mistake waits in the queue."""

import logging
import re
import shlex
from argparse import Namespace

from jobs.cli import parse
from jobs.cli.commands import compare
from jobs.cli.commands.run import drop_unused_flags
from jobs.compare.protocol import Protocol
from jobs.run.manifest import Manifest
from jobs.run.request import Request
from jobs.slurm import script
from jobs.slurm.directives import directives
from jobs.slurm.disk import require_room
from jobs.slurm.fetching import fetch_model
from jobs.work import slurm_client
from jobs.work.launch import require_one_way_to_spread
from jobs.work.zero3 import require_deepspeed
from steering.errors import InputError

log = logging.getLogger(__name__)

COMMANDS = ("train", "activations", "compare", "run")


def submit(args: Namespace) -> None:
    others, command = _split(args)
    _require_fit(args, command)
    run = command.run if command.command == "compare" else command.out
    if run is None:
        raise InputError("Name the run's folder with --out RUN.")
    if args.array and (most := slurm_client.largest_array()) and args.array.shards > most:
        log.warning(
            "An array may have %d tasks here, so the run gets %d shards, not %d.", most, most, args.array.shards
        )
        args.array = args.array._replace(shards=most)

    folder = run.absolute() / "slurm"
    text = script.render(args, command, run, directives(args, others, command, folder))
    if not args.dry_run:
        slurm_client.call("sbatch", "--test-only", stdin=text)
    model, revision = _checked(command)
    if args.dry_run:
        print(text, end="")
        return

    log.info("Fetching what the job needs, since compute nodes may be offline.")
    fetch_model(model, revision, trust_remote_code=command.trust_remote_code)
    for name in compare.models_needed(command) if command.command in ("compare", "run") else []:
        fetch_model(name)
    path = script.save(text, folder, command.command)
    job = slurm_client.call("sbatch", "--parsable", str(path)).strip().partition(";")[0]
    print(f"Submitted batch job {job}", flush=True)
    log.info("Its script is %s. Follow it with: %s", path, shlex.join(["stylevec", "status", str(run)]))


def _split(args: Namespace) -> tuple[list[str], Namespace]:
    """The options that are passed on to sbatch, and the job's own command."""
    words = args.argv[args.argv.index("--") + 1 :] if "--" in args.argv else []
    if not words or words[0] not in COMMANDS:
        raise InputError(
            f"Put `--` after sbatch's options, and then one of {', '.join(COMMANDS)}. "
            "For example: stylevec submit --time 30 -- train DATA --out RUN"
        )
    others = [word for word in args.passed_on[: -len(words)] if word != "--"]
    if others and not others[0].startswith("-"):
        raise InputError(f"{others[0]!r} is no option of sbatch. The job's own words go after `--`.")
    return others, parse(words)


def _require_fit(args: Namespace, command: Namespace) -> None:
    if command.command == "compare":
        if args.array or {args.nodes, args.ntasks, args.ntasks_per_node} - {None, "1"}:
            raise InputError("compare runs in one process. Leave out --array, --nodes and --ntasks.")
        return
    if args.array and command.shard:
        raise InputError("--array gives each of its tasks a shard. Leave out --shard.")
    require_one_way_to_spread(command)
    if command.zero3:
        require_deepspeed()


def _checked(command: Namespace) -> tuple[str, str | None]:
    """Check data and settings as the job will. Returns its model and revision."""
    if command.device and not re.fullmatch(r"auto|cpu|mps|cuda(:\d+)?", command.device):
        raise InputError(f"There is no device {command.device!r}. Choose from: cpu, cuda, cuda:N.")
    command = Namespace(**{**vars(command), "device": None})  # a login node lacks the job's GPUs
    if command.command in ("compare", "run"):
        compare.check(command)
    if command.command == "compare":
        manifest = Manifest.read(command.run)
        return manifest.model, manifest.revision
    if command.command == "run":
        drop_unused_flags(command)
    request = Request.checked(command)  # reading a hub data set fetches it
    if request.corpus:
        log.info("%s", request.corpus.brief())
    run = request.preview(trust_remote_code=command.trust_remote_code)
    if command.command == "run":
        Protocol.checked(run, command)
    require_room(run, trains="max_loss" in command, records="pooling" in command)
    return request.model, request.revision
