"""Calling SLURM's own commands."""

import os
import re
import subprocess
from contextlib import suppress

from steering.errors import InputError

# A job's own variables would pass through sbatch into the next job. SLURM's other ones say how to reach the cluster.
_OF_THE_CALLING_JOB = re.compile(r"(?!SLURM_(CONF|JWT|CLUSTERS))(SLURM|SLURMD|PMIX?)_.*|SRUN_CPUS_PER_TASK")


def call(*words: str, stdin: str = "") -> str:
    """The command's standard output."""
    env = {name: value for name, value in os.environ.items() if not _OF_THE_CALLING_JOB.fullmatch(name)}
    if "SLURM_JOB_ID" in os.environ:
        env.pop("CUDA_VISIBLE_DEVICES", None)
    try:
        ended = subprocess.run(words, input=os.fsencode(stdin), capture_output=True, env=env)
    except FileNotFoundError:
        raise InputError(
            f"There is no {words[0]} here. Submit from the cluster's login node, or see the script with --dry-run."
        ) from None
    if ended.returncode:
        raise InputError(f"{words[0]} refused. Mend what it names and try again:\n{os.fsdecode(ended.stderr).strip()}")
    return os.fsdecode(ended.stdout)


def largest_array() -> int | None:
    """The most tasks that the site lets an array have, if SLURM is there to ask."""
    with suppress(InputError):
        limits = re.findall(r"(?:MaxArraySize\s*= |max_array_tasks=)(\d+)", call("scontrol", "show", "config"))
        return min(map(int, limits), default=None)
    return None


def nodes(partition: str | None) -> list[tuple[int, int, str]]:
    """The cores, megabytes and generic resources of a partition's nodes, if SLURM is there to ask."""
    with suppress(InputError):
        lines = call("sinfo", "--noheader", "--Node", "--format=%P %c %m %G").splitlines()
        return [
            (int(cores), int(memory), gres)
            for name, cores, memory, gres in map(str.split, lines)
            if (name.rstrip("*") in partition.split(",") if partition else name.endswith("*"))
        ]
    return []


def first_address(nodes: str) -> str:
    """Of a list such as `gpu[01-04]`. A node's name need not be its host's."""
    node = call("scontrol", "show", "hostnames", nodes).split()[0]
    address = re.search(r"NodeAddr=(\S+)", call("scontrol", "show", "node", node))
    return address[1] if address else node
