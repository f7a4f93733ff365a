"""Calling SLURM's own commands."""

import os
import re
import subprocess
from contextlib import suppress

from steering.errors import InputError


def call(*words: str, stdin: str = "") -> str:
    """The command's standard output."""
    try:
        ended = subprocess.run(words, input=os.fsencode(stdin), capture_output=True)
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


def first_address(nodes: str) -> str:
    """Of a list such as `gpu[01-04]`. A node's name need not be its host's."""
    node = call("scontrol", "show", "hostnames", nodes).split()[0]
    address = re.search(r"NodeAddr=(\S+)", call("scontrol", "show", "node", node))
    return address[1] if address else node
