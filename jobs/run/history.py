"""`history/`: each command that changed a run, with what it ran on. A command's workers and shards share a file."""

import datetime
import hashlib
import json
import os
import platform
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from importlib.metadata import version
from operator import itemgetter
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from jobs import __version__
from jobs.run.files import unless_gone
from jobs.run.folder import Run
from jobs.settings import CompareSettings, JobSettings, StatusSettings
from jobs.sharing import shared_value
from steering.files import atomic_write

if TYPE_CHECKING:
    import torch

FOLDER = "history"
NEW_RUN = "NEW_RUN"
# These say where and how a command ran, and not what it made.
LAUNCH_FLAGS = ("--workers", "--device", "--device-map", "--batch-tokens", "--zero3", "--track")


@dataclass(frozen=True)
class Command:
    lines: list[list[str]]  # the command with its arguments, and then each flag with its values
    folder: str  # the word in them that names the run
    has_data_in_memory: bool
    versions: dict[str, str]
    device: str | None
    slurm_job: str | None
    working_folder: str = ""
    first: str = ""  # these two are times in UTC: a command that is given again is one entry
    last: str = ""

    @property
    def words(self) -> list[str]:
        return ["stylevec", *(word for line in self.lines for word in line)]

    @property
    def shared_words(self) -> list[str]:
        """The command's words without requests or system prompts, for a page that others see."""
        return ["stylevec", *(word for line in self.lines for word in _shared_line(line))]


def _shared_line(line: list[str]) -> list[str]:
    """A line is the command with its arguments, or a flag with its values."""
    first, *values = line
    if first == "--" or not first.startswith("--"):
        return [first, *(shared_value("data", word) for word in values)]
    flag, equals, value = first.partition("=")
    name = flag.removeprefix("--").replace("-", "_")
    if equals:
        return [f"{flag}={shared_value(name, value)}"]
    return [flag, *(shared_value(name, word) for word in values)]


def record(
    run: Run, settings: JobSettings | StatusSettings | CompareSettings, device: "torch.device | None" = None
) -> None:
    """Add the command to the run's history. Call it before changing the run, since a job may be killed."""
    command = _command(settings, device)
    history = read(run)
    now = datetime.datetime.now(datetime.UTC).isoformat(timespec="milliseconds")
    same = next((entry for entry in history if replace(entry, first="", last="") == command), None)
    if same is not None and same is max(history, key=lambda entry: entry.last):
        return  # it is the latest command already

    run.identity.require_current()
    name = hashlib.sha256(ascii(command).encode()).hexdigest()[:16]
    dated = replace(command, first=same.first if same else now, last=now)
    with atomic_write(run.path / FOLDER / f"{name}.json") as file:
        file.write(json.dumps(asdict(dated), indent=2).encode() + b"\n")


def _command(settings: JobSettings | StatusSettings | CompareSettings, device: "torch.device | None") -> Command:
    has_data_in_memory = False
    if isinstance(settings, JobSettings) and not all(isinstance(source, str) for source in settings.data):
        has_data_in_memory = True
        settings = replace(settings, data=("DATA",))
    return Command(
        lines=[line for line in settings.command_line() if line[0] != "--shard"],
        folder=str(settings.folder),
        has_data_in_memory=has_data_in_memory,
        versions={"stylevec": __version__, "torch": version("torch"), "transformers": version("transformers")},
        device=_device_name(device),
        slurm_job=_slurm_job(is_sharded=bool(getattr(settings, "shard", None))),
        working_folder=str(Path.cwd()),
    )


def read(run: Run) -> list[Command]:
    """Return the commands in the order in which they were first given. A damaged entry is skipped, and stops no job."""
    commands = []
    for path in run.path.glob(f"{FOLDER}/*.json"):
        with unless_gone(), suppress(ValueError):
            commands.append(msgspec.convert(json.loads(path.read_bytes()), Command))
    return sorted(commands, key=lambda command: command.first)


def to_repeat(run: Run) -> list[list[str]]:
    """Return the commands that make the run anew with exactly its model, or none if the run has no history."""
    manifest = run.manifest
    commands = read(run)
    if not manifest.has_history or not commands:
        return []

    # A command that was given again after another one is repeated again too.
    timeline = []
    for command in commands:
        timeline += [(time, command) for time in {command.first, command.last}]
    timeline.sort(key=itemgetter(0))

    pinned = {"--model": manifest.model, "--revision": manifest.revision, "--dtype": manifest.dtype}
    steps: list[Command] = []
    for _, command in timeline:
        lines = [line for line in command.lines if line[0] not in (*LAUNCH_FLAGS, *pinned)]
        lines = [_with_new_run(line, command.folder) for line in lines]
        if not steps or lines != steps[-1].lines:
            steps.append(replace(command, lines=lines))
    # The pinned flags go right after the first command's arguments.
    steps[0].lines[1:1] = [[flag, value] for flag, value in pinned.items() if value]
    return [step.shared_words for step in steps]


def _with_new_run(line: list[str], folder: str) -> list[str]:
    """Replace the run's folder with a placeholder, if this line names it."""
    first, *values = line
    is_run_argument = values == [folder] and first in ("--", "aggregate", "refine", "compare")
    if first.startswith("--out") or is_run_argument:
        return [first.partition("=")[0], NEW_RUN]
    return line


def _device_name(device: "torch.device | None") -> str | None:
    if device is None:
        return None
    import torch

    if device.type == "cuda":
        return f"cuda ({torch.cuda.get_device_name(device)})"
    return f"{device.type} ({torch.cpu.get_capabilities().get('cpu_name') or platform.machine()})"


def _slurm_job(is_sharded: bool) -> str | None:
    """Return the job's id as `squeue` shows it. The tasks of an array that share one run count as one job."""
    array_id = os.environ.get("SLURM_ARRAY_JOB_ID")
    if not array_id:
        return os.environ.get("SLURM_JOB_ID")
    if is_sharded:
        return array_id
    return f"{array_id}_{os.environ.get('SLURM_ARRAY_TASK_ID')}"
