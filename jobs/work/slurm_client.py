"""Calling SLURM's own commands."""

import os
import re
import subprocess
from contextlib import suppress

from steering.errors import InputError

# A job's own variables would pass through sbatch into the next job. SLURM's other ones say how to reach the cluster.
_OF_THE_CALLING_JOB = re.compile(r"(?!SLURM_(CONF|JWT|CLUSTERS))(SLURM|SLURMD|PMIX?)_.*|SRUN_CPUS_PER_TASK")


def call(*words: str, stdin: str = "") -> str:
    """Run a SLURM command, and return its standard output."""
    env = {name: value for name, value in os.environ.items() if not _OF_THE_CALLING_JOB.fullmatch(name)}
    if "SLURM_JOB_ID" in os.environ:
        env.pop("CUDA_VISIBLE_DEVICES", None)
    try:
        process = subprocess.run(words, input=os.fsencode(stdin), capture_output=True, env=env)
    except FileNotFoundError:
        raise InputError(
            f"There is no {words[0]} here. Submit from the cluster's login node, or see the script with --dry-run."
        ) from None
    if process.returncode:
        raise InputError(
            f"{words[0]} refused. Mend what it names and try again:\n{os.fsdecode(process.stderr).strip()}"
        )
    return os.fsdecode(process.stdout)


def largest_array() -> int | None:
    """Return the most tasks that the site allows in an array, or None if SLURM does not say."""
    with suppress(InputError):
        limits = re.findall(r"(?:MaxArraySize\s*= |max_array_tasks=)(\d+)", call("scontrol", "show", "config"))
        return min(map(int, limits), default=None)
    return None


def nodes(partition: str | None) -> list[tuple[int, int, str]]:
    """Return the cores, megabytes and generic resources of a partition's nodes, or none if SLURM cannot be asked."""
    try:
        lines = call("sinfo", "--noheader", "--Node", "--format=%P %c %m %G").splitlines()
    except InputError:
        return []
    resources = []
    for line in lines:
        name, cores, megabytes, gres = line.split()
        is_default = name.endswith("*")
        is_wanted = name.rstrip("*") in partition.split(",") if partition else is_default
        if is_wanted:
            resources.append((int(cores), int(megabytes), gres))
    return resources


def first_address(nodes: str) -> str:
    """Return the address of the first node in a list such as `gpu[01-04]`. A node's name need not be its host name."""
    node = call("scontrol", "show", "hostnames", nodes).split()[0]
    address = re.search(r"NodeAddr=(\S+)", call("scontrol", "show", "node", node))
    return address[1] if address else node
