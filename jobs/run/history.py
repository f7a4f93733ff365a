"""`history/`: each command that changed a run, with what it ran on. A command's workers and shards share a file."""

import datetime
import hashlib
import json
import os
import platform
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from importlib.metadata import version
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
        """For a page that others see, without requests or system prompts."""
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


def note(
    run: Run, settings: JobSettings | StatusSettings | CompareSettings, device: "torch.device | None" = None
) -> None:
    """Call it before the change, since a job may be killed."""
    is_in_memory = isinstance(settings, JobSettings) and not all(isinstance(own, str) for own in settings.data)
    if isinstance(settings, JobSettings) and is_in_memory:
        settings = replace(settings, data=("DATA",))
    lines = [own for own in settings.command_line() if own[0] != "--shard"]
    job = _slurm_job(is_sharded=bool(getattr(settings, "shard", None)))
    versions = {"stylevec": __version__, **{name: version(name) for name in ("torch", "transformers")}}
    command = Command(lines, str(settings.folder), is_in_memory, versions, _name(device), job, str(Path.cwd()))
    earlier, now = read(run), datetime.datetime.now(datetime.UTC).isoformat(timespec="milliseconds")
    same = next((own for own in earlier if replace(own, first="", last="") == command), None)
    if same is None or same is not max(earlier, key=lambda own: own.last):
        run.identity.require_current()
        name = hashlib.sha256(ascii(command).encode()).hexdigest()[:16]
        entry = replace(command, first=same.first if same else now, last=now)
        with atomic_write(run.path / FOLDER / f"{name}.json") as file:
            file.write(json.dumps(asdict(entry), indent=2).encode() + b"\n")


def read(run: Run) -> list[Command]:
    """In the order in which they were first given. A damaged entry is left out, and stops no job."""
    commands = []
    for path in run.path.glob(f"{FOLDER}/*.json"):
        with unless_gone(), suppress(ValueError):
            commands.append(msgspec.convert(json.loads(path.read_bytes()), Command))
    return sorted(commands, key=lambda own: own.first)


def to_repeat(run: Run) -> list[list[str]]:
    """The commands that make the run anew, with the very model that it has. A run with no history has none."""
    manifest, commands = run.manifest, read(run)
    if not manifest.has_history or not commands:
        return []
    pinned = {"--model": manifest.model, "--revision": manifest.revision, "--dtype": manifest.dtype}
    # A command that was given again after another one is repeated again too.
    timed = sorted(((time, own) for own in commands for time in {own.first, own.last}), key=lambda own: own[0])
    steps: list[Command] = []
    for _, command in timed:
        lines = [line for line in command.lines if line[0] not in (*LAUNCH_FLAGS, *pinned)]
        lines = [_with_new_run(line, command.folder) for line in lines]
        if not steps or lines != steps[-1].lines:
            steps.append(replace(command, lines=lines))
    steps[0].lines[1:1] = [[flag, value] for flag, value in pinned.items() if value]
    return [step.shared_words for step in steps]


def _with_new_run(line: list[str], folder: str) -> list[str]:
    names_the_run = line[0].startswith("--out") or (
        line[1:] == [folder] and line[0] in ("--", "aggregate", "refine", "compare")
    )
    return [line[0].partition("=")[0], NEW_RUN] if names_the_run else line


def _name(device: "torch.device | None") -> str | None:
    if device is None:
        return None
    import torch

    if device.type == "cuda":
        return f"cuda ({torch.cuda.get_device_name(device)})"
    return f"{device.type} ({torch.cpu.get_capabilities().get('cpu_name') or platform.machine()})"


def _slurm_job(is_sharded: bool) -> str | None:
    """As `squeue` names it. The tasks of an array that share one run are one job."""
    if array := os.environ.get("SLURM_ARRAY_JOB_ID"):
        return array if is_sharded else f"{array}_{os.environ.get('SLURM_ARRAY_TASK_ID')}"
    return os.environ.get("SLURM_JOB_ID")
