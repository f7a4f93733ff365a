"""How much memory is free, and how running out of it shows."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil
import torch

OWN_CGROUPS, CGROUP_ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# By controller: the limit, the usage, and the file cache that the usage includes. Version 2 has the empty name.
CGROUP_FILES = {
    "": ("memory.max", "memory.current", ("active_file", "inactive_file")),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")),
}


def free_bytes(device: torch.device) -> int:
    """What torch's allocator has cached counts as free. MPS shares the machine's memory."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    return min([psutil.virtual_memory().available + psutil.swap_memory().free, *_room_in_cgroups()])


def _room_in_cgroups() -> Iterator[int]:
    """A SLURM job or a container has less than its node. The limit may be on any parent of the process's group."""
    for line in OWN_CGROUPS.read_text().splitlines() if OWN_CGROUPS.exists() else []:
        _, controller, name = line.split(":", 2)
        if controller not in CGROUP_FILES:
            continue
        limit, usage, cache_keys = CGROUP_FILES[controller]
        group = Path(name.lstrip("/"))
        for folder in (CGROUP_ROOT / controller / level for level in (group, *group.parents)):
            with suppress(OSError, ValueError):  # a level that is not mounted, or whose limit is "max"
                stat = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                used = int((folder / usage).read_text()) - sum(int(stat.get(key, 0)) for key in cache_keys)
                yield max(0, int((folder / limit).read_text()) - used)


def is_out_of_memory(error: BaseException) -> bool:
    # Only CUDA has an error class for it; the CPU and MPS allocators raise a plain RuntimeError.
    phrases = ("out of memory", "can't allocate memory", "not enough memory", "alloc_failed")
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or (
        isinstance(error, RuntimeError) and any(phrase in str(error).lower() for phrase in phrases)
    )
