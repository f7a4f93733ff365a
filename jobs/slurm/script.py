"""The batch script: plain bash, for a person to read and edit."""

import os
import shlex
import sys
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path

import jinja2

from jobs.settings import Settings
from jobs.slurm.options import SlurmSettings, Submittable
from steering.files import atomic_write


def render(slurm: SlurmSettings, runs: Sequence[Submittable], directives: Sequence[str], *, is_grid: bool) -> str:
    """An array's tasks are the shards of one run, or share a grid's runs among them."""
    is_sharded = bool(slurm.array) and not is_grid
    environment = jinja2.Environment(trim_blocks=True, keep_trailing_newline=True, undefined=jinja2.StrictUndefined)
    environment.filters["quoted"] = lambda value: shlex.quote(str(value))
    return environment.from_string(files("jobs.slurm").joinpath("job.sbatch.j2").read_text()).render(
        directives=directives,
        directory=Path.cwd(),
        python=sys.executable,
        max_requeues=slurm.max_requeues,
        tasks=slurm.array and slurm.array.shards,
        is_grid=is_grid,
        warning=slurm.signal.name,
        setup=slurm.setup,
        in_lockstep=getattr(runs[0], "zero3", False),  # then the others would wait for a dead worker's weights
        runs=[(own.folder, _command_lines(own, is_sharded=is_sharded)) for own in runs],
    )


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
