"""The batch script: plain bash, for a person to read and edit."""

import os
import re
import shlex
import sys
from collections.abc import Iterator, Sequence
from importlib.resources import files
from itertools import count
from pathlib import Path

import jinja2
from huggingface_hub import constants

from jobs.settings import Settings
from jobs.slurm import container
from jobs.slurm.options import SlurmSettings, Submittable
from jobs.slurm.resources import Gpus, resources
from steering.errors import InputError
from steering.files import atomic_write

COPIED_OPTIONS = (
    "partition",
    "account",
    "time",
    "nodes",
    "mem",
    "gpus_per_node",
    "gpus",
    "gres",
    "ntasks",
    "ntasks_per_node",
)


def render(slurm: SlurmSettings, runs: Sequence[Submittable], logs: Path, *, is_grid: bool) -> str:
    """Return the batch script. An array's tasks are the shards of one run, or share a grid's runs among them."""
    is_sharded = bool(slurm.array) and not is_grid
    environment = jinja2.Environment(trim_blocks=True, keep_trailing_newline=True, undefined=jinja2.StrictUndefined)
    environment.filters["quoted"] = lambda value: shlex.quote(str(value))
    template = environment.from_string(files("jobs.slurm").joinpath("job.sbatch.j2").read_text())
    return template.render(
        directives=_directives(slurm, runs[0], logs),
        directory=Path.cwd(),
        python=sys.executable,
        caches=_caches(),
        image=container.checked_image(slurm.apptainer) if slurm.apptainer else None,
        mounts=container.mounts(runs, [Path.cwd(), logs.parent, *_caches().values()]) if slurm.apptainer else [],
        has_gpus=bool(Gpus.asked_by(slurm)),
        max_requeues=slurm.max_requeues,
        tasks=slurm.array.shards if slurm.array else None,
        is_grid=is_grid,
        warning=slurm.signal.name,
        setup=slurm.setup,
        in_lockstep=getattr(runs[0], "zero3", False),  # then the others would wait for a dead worker's weights
        runs=[(settings.folder, _command_lines(settings, is_sharded=is_sharded)) for settings in runs],
    )


def _caches() -> dict[str, Path]:
    """Return the caches for the script to name, since a job need not inherit the environment or have the same home."""
    home = Path(constants.HF_HOME)
    folders = {
        "HF_HUB_CACHE": constants.HF_HUB_CACHE,
        "HF_DATASETS_CACHE": os.getenv("HF_DATASETS_CACHE", str(home / "datasets")),
        "HF_MODULES_CACHE": os.getenv("HF_MODULES_CACHE", str(home / "modules")),
    }
    return {name: Path(folder).expanduser().absolute() for name, folder in folders.items()}


def _command_lines(settings: Settings, *, is_sharded: bool) -> list[str]:
    quoted = [shlex.join(line) for line in settings.command_line()]
    if is_sharded:
        quoted.insert(1, '--shard "$SLURM_ARRAY_TASK_ID/$shards"')
    return quoted


def save(script: str, folder: Path, name: str) -> Path:
    """Save the script under a new name, since an earlier script may have been edited."""
    folder.mkdir(parents=True, exist_ok=True)
    for number in count(1):
        path = folder / f"{name}-{number}.sbatch"
        if not path.exists():
            break
    with atomic_write(path) as file:
        file.write(os.fsencode(script))
    return path


def _directives(slurm: SlurmSettings, settings: Submittable, folder: Path) -> list[str]:
    """Return the `#SBATCH` lines. The options that are passed on come last, so they win."""
    words = [f"--job-name=stylevec-{settings.command}"]
    for name in COPIED_OPTIONS:
        value = getattr(slurm, name)
        if value:
            words.append(f"--{name.replace('_', '-')}={value}")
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
    escaped_folder = str(folder).replace("%", "%%")
    job_id = "%A_%a" if is_array else "%j"
    return f"{escaped_folder}/{job_id}.log"


def _lines(words: Sequence[str]) -> Iterator[str]:
    """Yield a line for each option, with the values that follow it."""
    line: list[str] = []
    for word in words:
        if word.startswith("-") and line:
            yield " ".join(line)
            line = []
        line.append(_quoted(word))
    yield " ".join(line)


def _quoted(word: str) -> str:
    """Quote a word for an #SBATCH line.

    sbatch is not a shell: it expands nothing, a backslash escapes in any quotes, and nothing can hold a line break.
    """
    if "\n" in word or "\r" in word:
        raise InputError(f"An #SBATCH line cannot hold the line break in {word!r}. Leave it out.")
    if re.fullmatch(r"[\w@%+=:,./-]+", word):
        return word
    match = re.match(r"--[\w-]+=", word)
    name = match[0] if match else ""
    escaped_value = re.sub(r'["\\]', r"\\\g<0>", word.removeprefix(name))
    return f'{name}"{escaped_value}"'
