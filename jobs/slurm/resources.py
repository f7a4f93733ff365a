"""What a job asks for besides the user's own options: tasks, and for each GPU cores and memory."""

import logging
import math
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
    """The GPUs that a job asks for, in each of sbatch's ways. A count is 0 if the job does not ask in that way."""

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
    """Count the GPUs in a list such as `gpu:a100:4,tmp:100`, `gres/gpu=2`, or sinfo's `gpu:4(S:0-1)`."""
    kinds = re.sub(r"\(.*?\)", "", resources or "").split(",")
    return _count(",".join(kind for kind in kinds if _GPUS.fullmatch(kind)))


def resources(slurm: SlurmSettings, settings: Submittable) -> list[str]:
    """Return the sbatch options to add to the user's own."""
    gpus = Gpus.asked_by(slurm)
    if _user_sets_tasks(slurm):
        tasks = []
        if not settings.device_map:
            _warn_if_uneven(slurm, gpus)
    else:
        tasks = _tasks(slurm, settings, gpus)
    if not gpus:
        return tasks
    words = tasks + _cores_and_memory(slurm, gpus, tasks)
    # Bound to one GPU under device cgroups, a task cannot reach the others', and NCCL fails.
    if getattr(settings, "zero3", False) and slurm.option("gpu-bind") is None:
        words.append("--gpu-bind=none")
    return words


def warn_of_unused_gpus(slurm: SlurmSettings, settings: Submittable) -> None:
    gpus = Gpus.asked_by(slurm)
    device = settings.device or ""
    workers = getattr(settings, "workers", None)
    if not gpus and device.startswith("cuda"):
        log.warning("--device %s needs a GPU, and the job asks for none. Give --gpus-per-node N.", device)
    elif gpus and device != "cuda" and (":" not in device or max(gpus.per_node, gpus.in_all) > 1):
        log.warning("With --device %s, some of the job's GPUs will be idle. Leave the flag out.", device)
    elif workers and gpus.per_node not in (0, workers) and not settings.device_map:
        log.warning("A node has %s for %s.", counted(workers, "worker"), counted(gpus.per_node, "GPU"))


def _user_sets_tasks(slurm: SlurmSettings) -> bool:
    if slurm.ntasks or slurm.ntasks_per_node:
        return True
    return any(re.match(r"--n?tasks(-per-(node|gpu))?(=|$)", word) for word in slurm.passed_on)


def _tasks(slurm: SlurmSettings, settings: Submittable, gpus: Gpus) -> list[str]:
    """Return the options that set the number of tasks. A task is a worker, and by default each GPU gets one."""
    workers_per_node = settings.workers
    if not workers_per_node and settings.device_map:
        workers_per_node = 1

    if gpus.per_task:  # sbatch then wants the count of all tasks, and refuses --ntasks-per-gpu
        if gpus.per_task > 1 and not settings.device_map:
            log.warning(
                "A worker uses one of its task's %d GPUs. Give --gpus-per-task 1, or --device-map auto.", gpus.per_task
            )
        if not workers_per_node and gpus.in_all >= gpus.per_task:
            return [f"--ntasks={gpus.in_all // gpus.per_task}"]
        tasks_per_node = workers_per_node or max(gpus.per_node // gpus.per_task, 1)
        return [f"--ntasks={_nodes(slurm) * tasks_per_node}"]

    if gpus.in_all and not workers_per_node:
        return ["--ntasks-per-gpu=1"]
    if gpus.in_all and workers_per_node and not slurm.nodes:
        # Without --nodes, SLURM may spread the GPUs, and so multiply the tasks.
        nodes = 1 if settings.device_map else math.ceil(gpus.in_all / workers_per_node)
        return [f"--nodes={nodes}", f"--ntasks-per-node={workers_per_node}"]
    return [f"--ntasks-per-node={workers_per_node or gpus.per_node or 1}"]


def _warn_if_uneven(slurm: SlurmSettings, gpus: Gpus) -> None:
    nodes = _nodes(slurm)
    tasks_per_node = _count(slurm.option("ntasks-per-node") or slurm.option("tasks-per-node"))
    tasks = _count(slurm.ntasks) or tasks_per_node * nodes
    gpu_count = gpus.in_all or gpus.per_node * nodes or gpus.per_task * tasks
    if not tasks or not gpu_count or tasks == gpu_count:
        return
    if tasks == 1:
        outcome = "That task will start a worker for each"
    elif tasks > gpu_count:
        outcome = "Some will share a GPU, since a task is one worker"
    else:
        outcome = "Some GPUs will be idle, since a task is one worker"
    log.warning("The job has %s for %s. %s.", counted(tasks, "task"), counted(gpu_count, "GPU"), outcome)


def _cores_and_memory(slurm: SlurmSettings, gpus: Gpus, tasks: list[str]) -> list[str]:
    cores, megabytes = _share_of_one_gpu(slurm.partition)
    words = []
    user_sets_cores = (
        slurm.option("cpus-per-task") or slurm.option("cpus-per-gpu") or "cpu" in (slurm.option("tres-per-task") or "")
    )
    if not user_sets_cores:
        # Cores by task work on sites without cons_tres too, but newer SLURMs refuse them beside --ntasks-per-gpu.
        has_task_per_gpu = tasks == [f"--ntasks-per-node={gpus.per_node}"] and not gpus.in_all
        words.append(f"--cpus-per-task={cores}" if has_task_per_gpu else f"--cpus-per-gpu={cores}")
    user_sets_memory = any(slurm.option(name) for name in ("mem", "mem-per-cpu", "mem-per-gpu"))
    if megabytes and not user_sets_memory:
        words.append(f"--mem={megabytes * gpus.per_node}M" if gpus.per_node else f"--mem-per-gpu={megabytes}M")
    return words


def _share_of_one_gpu(partition: str | None) -> tuple[int, int]:
    """Return the cores and megabytes to ask for with each GPU, such that every GPU node of the partition has them."""
    cores = CORES_FOR_A_GPU
    megabytes = MEGABYTES_FOR_A_GPU
    for node_cores, node_megabytes, gres in slurm_client.nodes(partition):
        node_gpus = gpus_in(gres)
        if node_gpus:
            cores = min(cores, node_cores // node_gpus)
            megabytes = min(megabytes, 9 * node_megabytes // (10 * node_gpus))
    return max(cores, 1), megabytes


def _nodes(slurm: SlurmSettings) -> int:
    """Return the number of nodes, which for a range such as 2-4 is the least."""
    return _count((slurm.nodes or "").partition("-")[0]) or 1


def _count(text: str | None) -> int:
    """Add up the counts in `[TYPE:]N,...`, where N may be left out for 1."""
    ends = (re.split("[:=]", kind)[-1] for kind in (text or "").split(",") if kind)
    return sum(int(end) if end.isdecimal() else 1 for end in ends)
