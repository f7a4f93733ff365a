"""What a job asks for besides the user's own options: tasks, and for each GPU cores and memory."""

import logging
import re
from dataclasses import dataclass

from jobs.slurm.options import SlurmSettings, Submittable
from jobs.wording import counted
from jobs.work import slurm_client

log = logging.getLogger(__name__)

# Weights go straight to the GPU, so a worker needs the same for any model. A node with less gives its share.
CORES_FOR_A_GPU = 4
MEGABYTES_FOR_A_GPU = 32 << 10
_GPUS = re.compile(r"(?:gres[:/])?gpu(?:[:=].*)?")


@dataclass(frozen=True)
class Gpus:
    """In each of the ways that sbatch can be asked. 0 is not asked."""

    per_node: int
    per_task: int
    in_all: int

    @classmethod
    def asked_by(cls, slurm: SlurmSettings) -> "Gpus":
        per_socket = _count(slurm.option("gpus-per-socket")) * (_count(slurm.option("sockets-per-node")) or 1)
        return cls(
            per_node=_count(slurm.option("gpus-per-node")) or gpus_in(slurm.option("gres")) or per_socket,
            per_task=_count(slurm.option("gpus-per-task")) or gpus_in(slurm.option("tres-per-task")),
            in_all=_count(slurm.option("gpus")),
        )

    def __bool__(self) -> bool:
        return bool(self.per_node or self.per_task or self.in_all)


def gpus_in(resources: str | None) -> int:
    """Of a list such as `gpu:a100:4,tmp:100`, `gres/gpu=2`, or sinfo's `gpu:4(S:0-1)`."""
    kinds = re.sub(r"\(.*?\)", "", resources or "").split(",")
    return _count(",".join(kind for kind in kinds if _GPUS.fullmatch(kind)))


def resources(slurm: SlurmSettings, settings: Submittable) -> list[str]:
    gpus = Gpus.asked_by(slurm)
    if _has_own_tasks(slurm):
        tasks = []
        if not settings.device_map:
            _warn_if_uneven(slurm, gpus)
    else:
        tasks = _tasks(slurm, settings, gpus)
    if not gpus:
        return tasks
    # Bound to one GPU under device cgroups, a task cannot reach the others', and NCCL fails.
    is_bound = getattr(settings, "zero3", False) and slurm.option("gpu-bind") is None
    return [*tasks, *_cores_and_memory(slurm, gpus, tasks), *(["--gpu-bind=none"] if is_bound else [])]


def warn_of_unused_gpus(slurm: SlurmSettings, settings: Submittable) -> None:
    gpus, device, workers = Gpus.asked_by(slurm), settings.device or "", getattr(settings, "workers", None)
    if not gpus and device.startswith("cuda"):
        log.warning("--device %s needs a GPU, and the job asks for none. Give --gpus-per-node N.", device)
    elif gpus and device != "cuda" and (":" not in device or max(gpus.per_node, gpus.in_all) > 1):
        log.warning("With --device %s, some of the job's GPUs will be idle. Leave the flag out.", device)
    elif workers and gpus.per_node not in (0, workers) and not settings.device_map:
        log.warning("A node has %s for %s.", counted(workers, "worker"), counted(gpus.per_node, "GPU"))


def _has_own_tasks(slurm: SlurmSettings) -> bool:
    return bool(slurm.ntasks or slurm.ntasks_per_node) or any(
        re.match(r"--n?tasks(-per-(node|gpu))?(=|$)", word) for word in slurm.passed_on
    )


def _tasks(slurm: SlurmSettings, settings: Submittable, gpus: Gpus) -> list[str]:
    """A task is a worker, and each GPU gets one."""
    each_node = settings.workers or (1 if settings.device_map else 0)
    if gpus.per_task:  # sbatch then wants the count of all tasks, and refuses --ntasks-per-gpu
        if gpus.per_task > 1 and not settings.device_map:
            log.warning(
                "A worker uses one of its task's %d GPUs. Give --gpus-per-task 1, or --device-map auto.", gpus.per_task
            )
        in_all = 0 if each_node else gpus.in_all // gpus.per_task
        return [f"--ntasks={in_all or _nodes(slurm) * (each_node or gpus.per_node // gpus.per_task or 1)}"]
    if gpus.in_all and not each_node:
        return ["--ntasks-per-gpu=1"]
    if each_node and gpus.in_all and not slurm.nodes:  # or else SLURM may spread the GPUs, and so multiply the tasks
        nodes = 1 if settings.device_map else -(-gpus.in_all // each_node)
        return [f"--nodes={nodes}", f"--ntasks-per-node={each_node}"]
    return [f"--ntasks-per-node={each_node or gpus.per_node or 1}"]


def _warn_if_uneven(slurm: SlurmSettings, gpus: Gpus) -> None:
    tasks = _count(slurm.ntasks) or _count(slurm.option("ntasks-per-node") or slurm.option("tasks-per-node")) * _nodes(
        slurm
    )
    count = gpus.in_all or gpus.per_node * _nodes(slurm) or gpus.per_task * tasks
    if tasks and count and tasks != count:
        fate = "Some will share a GPU" if tasks > count else "Some GPUs will be idle"
        fate = "That task will start a worker for each" if tasks == 1 else f"{fate}, since a task is one worker"
        log.warning("The job has %s for %s. %s.", counted(tasks, "task"), counted(count, "GPU"), fate)


def _cores_and_memory(slurm: SlurmSettings, gpus: Gpus, tasks: list[str]) -> list[str]:
    nodes = [
        (cores, memory, count)
        for cores, memory, gres in slurm_client.nodes(slurm.partition)
        if (count := gpus_in(gres))
    ]
    cores = max(1, min([CORES_FOR_A_GPU, *(cores // count for cores, _, count in nodes)]))
    memory = min([MEGABYTES_FOR_A_GPU, *(9 * memory // (10 * count) for _, memory, count in nodes)])
    words = []
    if not any(slurm.option(name) for name in ("cpus-per-task", "cpus-per-gpu")) and "cpu" not in (
        slurm.option("tres-per-task") or ""
    ):
        # Cores by task work on sites without cons_tres too, but newer SLURMs refuse them beside --ntasks-per-gpu.
        is_one_each = tasks == [f"--ntasks-per-node={gpus.per_node}"] and not gpus.in_all
        words.append(f"--cpus-per-task={cores}" if is_one_each else f"--cpus-per-gpu={cores}")
    if memory and not any(slurm.option(name) for name in ("mem", "mem-per-cpu", "mem-per-gpu")):
        words.append(f"--mem={memory * gpus.per_node}M" if gpus.per_node else f"--mem-per-gpu={memory}M")
    return words


def _nodes(slurm: SlurmSettings) -> int:
    """The least, of a range such as 2-4."""
    return _count((slurm.nodes or "").partition("-")[0]) or 1


def _count(text: str | None) -> int:
    """Of `[TYPE:]N,...`, where N may be left out for 1."""
    ends = (re.split("[:=]", kind)[-1] for kind in (text or "").split(",") if kind)
    return sum(int(end) if end.isdecimal() else 1 for end in ends)
