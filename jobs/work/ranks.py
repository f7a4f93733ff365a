"""Which worker this process is, and which sentences are its own."""

import os
import uuid
from dataclasses import dataclass, field
from typing import Self

import numpy as np
import pyarrow as pa
import torch

from steering.model.devices import choose_device

TORCH_NAMES = ("RANK", "WORLD_SIZE", "LOCAL_RANK")
SRUN_NAMES = ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID")  # a batch script's own shell has SLURM_NTASKS
OUR_WORKER = "STYLEVEC_WORKER"


@dataclass(frozen=True)
class Worker:
    rank: int = 0
    count: int = 1
    local_rank: int = 0
    is_launched: bool = False
    is_ours: bool = False  # whether stylevec started it, and so will aggregate when all its workers have finished
    name: str = field(default_factory=lambda: uuid.uuid4().hex[:16])  # unique even if the same job starts twice

    @classmethod
    def from_environment(cls) -> Self:
        """Launchers' variables are read directly. A process group would tie each worker's life to the others'."""
        is_shell = "SLURM_PTY_PORT" in os.environ  # of `srun --pty`, whose other tasks do not run what is typed
        for names in (TORCH_NAMES,) if is_shell else (TORCH_NAMES, SRUN_NAMES):
            if names[0] in os.environ and names[1] in os.environ:
                rank, count, local_rank = (int(os.environ.get(name, 0)) for name in names)
                # A lone srun task is not a launcher's worker, and may still use all its GPUs.
                return cls(rank, count, local_rank, count > 1 or names == TORCH_NAMES, OUR_WORKER in os.environ)
        return cls()

    def device(self, name: str | None) -> torch.device:
        device = choose_device(name)
        if device.type == "cuda" and device.index is None:
            return torch.device("cuda", self.local_rank % torch.cuda.device_count())
        return device

    def part_of(self, rows: pa.Table, shard: tuple[int, int] | None) -> pa.Table:
        """This worker's part of its shard. Pass the whole selection: what is left differs with who starts when."""
        return shard_of(shard_of(rows, *shard or (0, 1)), self.rank, self.count)


def shard_of(rows: pa.Table, index: int, count: int) -> pa.Table:
    """Round-robin by length, so that shards differ by at most one sentence's tokens. The rows keep their order."""
    if count == 1:
        return rows
    places = np.sort(np.argsort(rows["tokens"].to_numpy(), kind="stable")[index::count])
    return rows.take(pa.array(places.tolist(), pa.int64()))  # an empty list has no type of its own
