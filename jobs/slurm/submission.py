"""Submitting a job. Every check that can be made now is, the cheapest first, so that no mistake waits in the queue."""

import logging
import re
import shlex
from dataclasses import replace
from pathlib import Path

from jobs.compare.protocol import check_files, checked_protocol, models_needed
from jobs.run.folder import Run
from jobs.run.request import Request
from jobs.settings import CompareSettings, ComparisonSettings, JobSettings
from jobs.slurm import script
from jobs.slurm.directives import directives
from jobs.slurm.disk import require_room
from jobs.slurm.fetching import fetch_model
from jobs.slurm.options import SlurmSettings
from jobs.work import slurm_client
from jobs.work.zero3 import require_deepspeed
from steering.errors import InputError

log = logging.getLogger(__name__)

Submittable = JobSettings | CompareSettings


def dry_run(slurm: SlurmSettings, settings: Submittable) -> str:
    """Check the job, and return its script."""
    text = _script(slurm, settings)
    _checked(settings)
    return text


def submit(slurm: SlurmSettings, settings: Submittable) -> str:
    """Returns the job's id."""
    text, folder = _script(slurm, settings), _folder(settings)
    slurm_client.call("sbatch", "--test-only", stdin=text)
    model, revision = _checked(settings)

    log.info("Fetching what the job needs, since compute nodes may be offline.")
    fetch_model(model, revision, trust_remote_code=settings.trust_remote_code)
    for name in models_needed(settings) if isinstance(settings, ComparisonSettings) else []:
        fetch_model(name)
    path = script.save(text, folder.absolute() / "slurm", settings.command)
    job = slurm_client.call("sbatch", "--parsable", str(path)).strip().partition(";")[0]
    log.info("The script is %s. Follow the job with: %s", path, shlex.join(["stylevec", "status", str(folder)]))
    return job


def _folder(settings: Submittable) -> Path:
    return settings.run if isinstance(settings, CompareSettings) else settings.out


def _script(slurm: SlurmSettings, settings: Submittable) -> str:
    _require_fit(slurm, settings)
    if slurm.array and (most := slurm_client.largest_array()) and (asked := slurm.array.shards) > most:
        log.warning("An array may have %d tasks here, so the run gets %d shards, not %d.", most, most, asked)
        slurm = replace(slurm, array=slurm.array._replace(shards=most))
    folder = _folder(settings)
    return script.render(slurm, settings, folder, directives(slurm, settings, folder.absolute() / "slurm"))


def _require_fit(slurm: SlurmSettings, settings: Submittable) -> None:
    if isinstance(settings, CompareSettings):
        if slurm.array or {slurm.nodes, slurm.ntasks, slurm.ntasks_per_node} - {None, "1"}:
            raise InputError("compare runs in one process. Leave out --array, --nodes and --ntasks.")
    elif slurm.array and settings.shard:
        raise InputError("--array gives each of its tasks a shard. Leave out --shard.")
    elif settings.zero3:
        require_deepspeed()


def _checked(settings: Submittable) -> tuple[str, str | None]:
    """Check data and settings as the job will. Returns its model and revision."""
    if settings.device and not re.fullmatch(r"auto|cpu|mps|cuda(:\d+)?", settings.device):
        raise InputError(f"There is no device {settings.device!r}. Choose from: cpu, cuda, cuda:N.")
    if isinstance(settings, ComparisonSettings):
        check_files(settings)
    if isinstance(settings, CompareSettings):
        run = Run.open(settings.run)
    else:
        request = Request.checked(replace(settings, device=None))  # a login node lacks the job's GPUs
        if request.corpus:
            log.info("%s", request.corpus.brief())
        run = request.preview()
    if isinstance(settings, ComparisonSettings):
        checked_protocol(run, settings)
    if isinstance(settings, JobSettings):
        require_room(run, settings.stages)
    return run.manifest.model, run.manifest.revision
