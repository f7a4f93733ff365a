"""Submitting a job. All that can be checked is checked first, so that no mistake waits in the queue."""

import json
import logging
import re
import shlex
import shutil
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError
from transformers import AutoConfig

from jobs.compare.protocol import models_needed
from jobs.run.folder import Run
from jobs.run.status import tally
from jobs.run.vector_table import MERGED_BYTES
from jobs.settings import CompareSettings, JobSettings, SentenceStage
from jobs.settings.grid import GridCell
from jobs.slurm import script
from jobs.slurm.options import Array, SlurmSettings, Submittable
from jobs.slurm.resources import Gpus, warn_of_unused_gpus
from jobs.work import slurm_client
from jobs.work.grid import grid_folder, write_grid
from jobs.work.orders import refining_settings
from jobs.work.running import checked
from jobs.work.zero3 import require_deepspeed
from steering.errors import InputError
from steering.model import architecture
from steering.model.loading import explaining_load_errors, load_tokenizer

log = logging.getLogger(__name__)

Grid = list[GridCell[Any]]

ROW_BYTES = 160  # besides the vector: id, text, tokens and the footer's index

# In the order in which transformers looks. A repository may have several, and only one is needed.
WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")


def dry_run(slurm: SlurmSettings, job: Submittable | Grid) -> str:
    """Check the job, and return its script."""
    folder, runs = _runs(slurm, job)
    text = _script(slurm, folder, runs, is_grid=isinstance(job, list))
    _check_runs(runs)
    cuda_problem = _why_no_cuda(slurm, runs)
    if cuda_problem:
        log.warning("%s", cuda_problem)
    return text


def submit(slurm: SlurmSettings, job: Submittable | Grid) -> str:
    """Check the job, fetch its models, submit it, and return its id."""
    folder, runs = _runs(slurm, job)
    text = _script(slurm, folder, runs, is_grid=isinstance(job, list))
    cuda_problem = _why_no_cuda(slurm, runs)
    if cuda_problem:
        raise InputError(cuda_problem)
    slurm_client.call("sbatch", "--test-only", stdin=text)
    models = _check_runs(runs)

    log.info("Fetching what the job needs, since compute nodes may be offline.")
    for name, revision, trust_remote_code in models:
        fetch_model(name, revision, trust_remote_code=trust_remote_code)
    if isinstance(job, list):
        write_grid(job)
        for settings in runs:  # a run with a folder stays listed when a narrower grid is given
            settings.folder.mkdir(exist_ok=True)
    path = script.save(text, folder.absolute() / "slurm", runs[0].command)
    job_id = slurm_client.call("sbatch", "--parsable", str(path)).strip().partition(";")[0]
    follow_command = shlex.join(["stylevec", "results" if isinstance(job, list) else "status", str(folder)])
    log.info("The script is %s. Follow the job with: %s", path, follow_command)
    return job_id


def _runs(slurm: SlurmSettings, job: Submittable | Grid) -> tuple[Path, list[Submittable]]:
    """Return the job's folder, and the settings of each of its runs."""
    runs: list[Submittable] = [cell.settings for cell in job] if isinstance(job, list) else [job]
    if Gpus.asked_by(slurm):
        # The device is named, so that a node whose CUDA fails cannot begin the run on its CPU.
        runs = [replace(run, device="cuda") if run.device in (None, "auto") else run for run in runs]
    warn_of_unused_gpus(slurm, runs[0])
    folder = grid_folder(job) if isinstance(job, list) else runs[0].folder
    return folder, runs


def _script(slurm: SlurmSettings, folder: Path, runs: list[Submittable], *, is_grid: bool) -> str:
    for settings in runs:
        _require_submittable(slurm, settings)
    task_layouts = {(getattr(run, "workers", 1), getattr(run, "zero3", 0), run.device_map) for run in runs}
    if len(task_layouts) > 1:
        raise InputError(
            "The runs of one array get the same tasks. Take workers, zero3 and device-map out of the grid."
        )
    if is_grid:
        array = slurm.array or Array(len(runs), "")
        slurm = replace(slurm, array=array._replace(shards=min(array.shards, len(runs))))
    if slurm.array:
        shards = slurm.array.shards
        max_tasks = slurm_client.largest_array()
        if max_tasks and shards > max_tasks:
            outcome = "some do several runs in turn" if is_grid else f"the run gets {max_tasks} shards, not {shards}"
            log.warning("An array may have %d tasks here, so %s.", max_tasks, outcome)
            slurm = replace(slurm, array=slurm.array._replace(shards=max_tasks))
    return script.render(slurm, runs, folder.absolute() / "slurm", is_grid=is_grid)


def _why_no_cuda(slurm: SlurmSettings, runs: list[Submittable]) -> str | None:
    """Return why the job could not use CUDA, or None.

    A login node has no GPU to try, but its torch is the job's, unless the job has an image.
    """
    needs_cuda = any((run.device or "").startswith("cuda") for run in runs)
    if not needs_cuda or slurm.apptainer or torch.backends.cuda.is_built():
        return None
    return f"The job is for GPUs, but torch {torch.__version__} here was built without CUDA. Install a CUDA build."


def _require_submittable(slurm: SlurmSettings, settings: Submittable) -> None:
    if isinstance(settings, CompareSettings) and settings.run is None:
        raise InputError("`submit` follows a run. Start a check of vectors with no run under srun or sbatch.")
    if slurm.array and settings.shard:
        raise InputError("--array gives each of its tasks a shard. Leave out --shard.")
    if isinstance(settings, JobSettings) and settings.zero3 and not slurm.apptainer:
        require_deepspeed()


def _check_runs(runs: list[Submittable]) -> list[tuple[str, str | None, bool]]:
    """Check data and settings as the job will. Return the models to fetch: name, revision, and whether to trust it."""
    previews = [_preview(settings) for settings in runs]
    runs_with_stages = [(preview.run, preview.stages) for preview in previews if preview.stages]
    if runs_with_stages:
        require_room(runs_with_stages)
    models = []
    for preview, settings in zip(previews, runs, strict=True):
        models.append((preview.run.manifest.model, preview.run.manifest.revision, settings.trust_remote_code))
        models += [(name, None, False) for name in preview.judges]
    return list(dict.fromkeys(models))


class _Preview(NamedTuple):
    run: Run
    stages: Sequence[SentenceStage]
    judges: list[str]  # the hub models that refining and comparing load


def _preview(settings: Submittable) -> _Preview:
    if settings.device and not re.fullmatch(r"auto|cpu|mps|cuda(:\d+)?", settings.device):
        raise InputError(f"There is no device {settings.device!r}. Choose from: cpu, cuda, cuda:N.")
    request, orders = checked(replace(settings, device=None))  # a login node lacks the job's GPUs
    if request.corpus and request.corpus.rows:
        log.info("%s", request.corpus.brief())
    run = request.preview()
    refinings = [refining_settings(run, asked) for asked in orders.refining.values()]
    judges: list[str] = []
    for stage_settings in (orders.comparison, *refinings):
        if stage_settings:
            judges += models_needed(stage_settings)
    return _Preview(run, request.stages, judges)


def require_room(runs: Sequence[tuple[Run, Sequence[SentenceStage]]]) -> None:
    """Refuse a job that the disk has no room for. The runs are in one folder, each with the stages to do."""
    vectors = 0
    growth = 0
    for run, stages in runs:
        bytes_per_vector = 4 * len(run.manifest.layers) * run.manifest.width + ROW_BYTES
        for stage in stages:
            counts = tally(run, stage)
            remaining = counts.total - counts.done
            vectors += remaining
            growth += remaining * bytes_per_vector
    spare = min(growth, MERGED_BYTES)

    first_run, _ = runs[0]
    path = first_run.path.absolute()
    existing_folder = next(folder for folder in (path, *path.parents) if folder.exists())
    free = shutil.disk_usage(existing_folder).free
    text = f"The job adds {vectors:,} vectors, about {_size(growth)}, and needs {_size(spare)} more to merge files"
    if growth + spare > free:
        raise InputError(f"{text}, but {_size(free)} is free. Make room, lower --limit, or give another --out.")
    log.info("%s. The disk has %s free; a quota may allow less.", text, _size(free))


def _size(count: int) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:.3g} MB"


def fetch_model(name: str, revision: str | None = None, *, trust_remote_code: bool = False) -> None:
    """Download a model, or check that a folder has all its files. Load no weights: a login node has little memory."""

    def fetch(file: str) -> Path | None:
        if Path(name).is_dir():
            return Path(name, file) if Path(name, file).is_file() else None
        with suppress(EntryNotFoundError):
            return Path(str(hf_hub_download(name, file, revision=revision)))
        return None

    with explaining_load_errors(name, revision):
        config = AutoConfig.from_pretrained(name, revision=revision, trust_remote_code=trust_remote_code)
        load_tokenizer(name, revision=revision, trust_remote_code=trust_remote_code)
        if trust_remote_code:
            with torch.device("meta"):  # this fetches the model's code
                architecture.auto_class(config, name).from_config(config, trust_remote_code=True)
        fetch("generation_config.json")
        for file in WEIGHTS:
            weights = fetch(file)
            if weights:
                break
        missing = []
        if weights and weights.suffix == ".json":
            shards = set(json.loads(weights.read_bytes())["weight_map"].values())
            missing = [shard for shard in sorted(shards) if not fetch(shard)]
    if missing or not weights:
        raise InputError(
            f"{name} lacks {missing[0] if missing else WEIGHTS[0]}. Check that the model's files are whole, and for a "
            "hub model that this node has a network."
        )
