"""The batch script: plain bash, for a person to read and edit."""

import os
import re
import shlex
import sys
from collections.abc import Iterator, Sequence
from importlib.resources import files
from pathlib import Path

import jinja2
from huggingface_hub import constants

from jobs.settings import Settings
from jobs.slurm import container
from jobs.slurm.options import SlurmSettings, Submittable
from jobs.slurm.resources import Gpus, resources
from steering.errors import InputError
from steering.files import atomic_write

PLAIN = ("partition", "account", "time", "nodes", "mem", "gpus_per_node", "gpus", "gres", "ntasks", "ntasks_per_node")


def render(slurm: SlurmSettings, runs: Sequence[Submittable], logs: Path, *, is_grid: bool) -> str:
    """An array's tasks are the shards of one run, or share a grid's runs among them."""
    is_sharded = bool(slurm.array) and not is_grid
    environment = jinja2.Environment(trim_blocks=True, keep_trailing_newline=True, undefined=jinja2.StrictUndefined)
    environment.filters["quoted"] = lambda value: shlex.quote(str(value))
    return environment.from_string(files("jobs.slurm").joinpath("job.sbatch.j2").read_text()).render(
        directives=_directives(slurm, runs[0], logs),
        directory=Path.cwd(),
        python=sys.executable,
        caches=_caches(),
        image=slurm.apptainer and container.checked_image(slurm.apptainer),
        mounts=slurm.apptainer and container.mounts(runs, [Path.cwd(), logs.parent, *_caches().values()]),
        has_gpus=bool(Gpus.asked_by(slurm)),
        max_requeues=slurm.max_requeues,
        tasks=slurm.array and slurm.array.shards,
        is_grid=is_grid,
        warning=slurm.signal.name,
        setup=slurm.setup,
        in_lockstep=getattr(runs[0], "zero3", False),  # then the others would wait for a dead worker's weights
        runs=[(own.folder, _command_lines(own, is_sharded=is_sharded)) for own in runs],
    )


def _caches() -> dict[str, Path]:
    """The script names them, since a job need not inherit the environment, or have the same home."""
    home = Path(constants.HF_HOME)
    defaults = {"HF_DATASETS_CACHE": home / "datasets", "HF_MODULES_CACHE": home / "modules"}
    folders = {"HF_HUB_CACHE": constants.HF_HUB_CACHE, **{name: os.getenv(name, own) for name, own in defaults.items()}}
    return {name: Path(folder).expanduser().absolute() for name, folder in folders.items()}


def _command_lines(settings: Settings, *, is_sharded: bool) -> list[str]:
    quoted = [shlex.join(line) for line in settings.command_line()]
    if is_sharded:
        quoted.insert(1, '--shard "$SLURM_ARRAY_TASK_ID/$shards"')
    return quoted


def save(script: str, folder: Path, name: str) -> Path:
    """Under a new name, since an earlier script may have been edited."""
    folder.mkdir(parents=True, exist_ok=True)
    number = 1
    while (path := folder / f"{name}-{number}.sbatch").exists():
        number += 1
    with atomic_write(path) as file:
        file.write(os.fsencode(script))
    return path


def _directives(slurm: SlurmSettings, settings: Submittable, folder: Path) -> list[str]:
    """The `#SBATCH` lines. The options that are passed on come last, so they win."""
    words = [f"--job-name=stylevec-{settings.command}"]
    words += [f"--{name.replace('_', '-')}={value}" for name in PLAIN if (value := getattr(slurm, name))]
    words += resources(slurm, settings)
    if slurm.array:
        words.append(f"--array=0-{slurm.array.shards - 1}{slurm.array.at_once}")
    words += [
        f"--output={slurm.output or _log_pattern(folder, is_array=bool(slurm.array))}",
        "--open-mode=append",
        "--requeue",
        f"--signal=B:{slurm.signal.name}@{slurm.signal.lead_seconds}",
    ]
    return list(_lines([*words, *slurm.passed_on]))


def _log_pattern(folder: Path, *, is_array: bool) -> str:
    if "\\" in str(folder) or not str(folder).isprintable():
        raise InputError(
            f"SLURM cannot write a log in {str(folder)!r}, for its backslash or control character. "
            "Rename the folder, or name another log with --output."
        )
    return f"{str(folder).replace('%', '%%')}/{'%A_%a' if is_array else '%j'}.log"


def _lines(words: Sequence[str]) -> Iterator[str]:
    """An option a line, with the values that follow it."""
    line: list[str] = []
    for word in words:
        if word.startswith("-") and line:
            yield " ".join(line)
            line = []
        line.append(_quoted(word))
    yield " ".join(line)


def _quoted(word: str) -> str:
    """sbatch is no shell: it expands nothing, a backslash escapes in any quotes, and nothing can hold a line break."""
    if "\n" in word or "\r" in word:
        raise InputError(f"An #SBATCH line cannot hold the line break in {word!r}. Leave it out.")
    if re.fullmatch(r"[\w@%+=:,./-]+", word):
        return word
    match = re.match(r"--[\w-]+=", word)
    name = match[0] if match else ""
    return name + '"' + re.sub(r'["\\]', r"\\\g<0>", word.removeprefix(name)) + '"'
