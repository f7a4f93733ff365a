"""How much memory there is, and how running out of it shows."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from steering.model.language_model import LanguageModel

OWN_CGROUPS = Path("/proc/self/cgroup")
CGROUP_ROOT = Path("/sys/fs/cgroup")
# By controller: the limit, the usage, and the file cache that the usage includes. Version 2 has the empty name.
CGROUP_FILES = {
    "": ("memory.max", "memory.current", ("active_file", "inactive_file")),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")),
}


def free_bytes(device: torch.device) -> int:
    """Return the device's free memory, which includes the cache of torch's allocator. MPS shares the machine's."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    free_on_machine = psutil.virtual_memory().available + psutil.swap_memory().free
    free_in_cgroups = [max(0, limit - used) for limit, used in _cgroups()]
    return min([free_on_machine, *free_in_cgroups])


def spare_bytes(lm: LanguageModel) -> int:
    """Return the device's memory less the model's. Other programs do not change it, so it may set a batch's size."""
    if lm.device.type == "cuda":
        return torch.cuda.mem_get_info(lm.device)[1] - torch.cuda.memory_allocated(lm.device)
    cgroup_limits = [limit for limit, _ in _cgroups()]
    total = min([psutil.virtual_memory().total, *cgroup_limits])
    return total - sum(weight.nbytes for weight in lm.model.parameters() if not weight.is_meta)


def _cgroups() -> Iterator[tuple[int, int]]:
    """Yield the limit and the usage of this process's cgroup and its parents. A SLURM job has less than its node."""
    if not OWN_CGROUPS.exists():
        return
    for line in OWN_CGROUPS.read_text().splitlines():
        _, controller, name = line.split(":", 2)
        if controller not in CGROUP_FILES:
            continue
        limit_file, usage_file, cache_keys = CGROUP_FILES[controller]
        group = Path(name.lstrip("/"))
        for level in (group, *group.parents):
            folder = CGROUP_ROOT / controller / level
            with suppress(OSError, ValueError):  # a level that is not mounted, or whose limit is "max"
                stat_lines = (folder / "memory.stat").read_text().splitlines()
                stat = dict(map(str.split, stat_lines))
                cached = sum(int(stat.get(key, 0)) for key in cache_keys)
                usage = int((folder / usage_file).read_text())
                limit = int((folder / limit_file).read_text())
                yield limit, usage - cached


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    # Only CUDA has an error class for it; the CPU and MPS allocators raise a plain RuntimeError.
    phrases = ("out of memory", "can't allocate memory", "not enough memory", "alloc_failed")
    return isinstance(error, RuntimeError) and any(phrase in str(error).lower() for phrase in phrases)
