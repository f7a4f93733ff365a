"""Sharding the frozen model among the workers with DeepSpeed's ZeRO-3."""

import os
import sys
import warnings
from collections import deque
from contextlib import redirect_stdout
from datetime import timedelta
from importlib.util import find_spec

import torch
import torch.distributed as dist

from jobs.run.model import load_model
from jobs.settings import DeviceSettings
from jobs.work.slurm_client import first_address
from jobs.work.workers import Worker, free_port
from steering.errors import InputError
from steering.model.devices import choose_device, choose_dtype
from steering.model.language_model import LanguageModel
from steering.passes.batching import ALONE, Lockstep

PATIENCE = timedelta(hours=1)  # the others wait while the first worker merges files
_ADDED_VARIABLES: set[str] = set()  # left in place, they would make a later job take itself for a launched worker

# DeepSpeed holds on to the process group, so gloo's threads outlive it. One that frees a poll's tensor while Python
# shuts down aborts the process, whose work is done. So the last poll is kept here, where no thread frees it.
_LAST_POLL: deque[dist.Work] = deque(maxlen=1)


def require_deepspeed() -> None:
    if find_spec("deepspeed") is None:
        raise InputError('--zero3 needs DeepSpeed. In stylevec\'s folder, run: pip install ".[deepspeed]"')


def join(worker: Worker, device: torch.device) -> Lockstep:
    """Form the process group, and return the lockstep that keeps its workers' passes together."""
    if device.type == "mps":
        raise InputError("--zero3 runs on CUDA or the CPU, not on MPS. Leave it out.")
    variables_before = set(os.environ)
    os.environ.update(RANK=str(worker.rank), WORLD_SIZE=str(worker.count), LOCAL_RANK=str(device.index or 0))
    if "MASTER_ADDR" not in os.environ:
        address, port = _master_address(worker)
        os.environ.update(MASTER_ADDR=address, MASTER_PORT=port)
    os.environ.setdefault("DS_ACCELERATOR", device.type)
    _ADDED_VARIABLES.update(os.environ.keys() - variables_before)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=PATIENCE)

    def poll(vote: bool) -> bool:
        votes = torch.tensor([int(vote)], device=device)
        work = dist.all_reduce(votes, async_op=True)
        work.wait()
        _LAST_POLL.append(work)
        return bool(votes)

    return Lockstep(poll)


def load_sharded(settings: DeviceSettings, name: str, revision: str | None, dtype_name: str | None) -> LanguageModel:
    """Load the model sharded. Each weight is split as it is read, so no worker ever holds the whole model."""
    dtype = choose_dtype(dtype_name, choose_device(settings.device))
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "bf16": {"enabled": dtype == torch.bfloat16},
        "fp16": {"enabled": dtype == torch.float16},
        "zero_optimization": {
            "stage": 3,
            "stage3_param_persistence_threshold": 0,
            # Both follow a recorded order of modules, and the engine's passes start and end at different ones.
            "stage3_prefetch_bucket_size": 0,
            "stage3_max_reuse_distance": 0,
        },
    }
    warnings.filterwarnings("ignore", "`torch.distributed.* is deprecated", FutureWarning)  # DeepSpeed's calls
    with redirect_stdout(sys.stderr):  # DeepSpeed logs to standard output
        import deepspeed
        from transformers.integrations import HfDeepSpeedConfig

        # On a CPU DeepSpeed would compile this for minutes, under a lock that outlives a kill. ZeRO never calls it.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        sharding = HfDeepSpeedConfig(config)  # from_pretrained shards for as long as this object lives
        lm = load_model(settings, name, revision, dtype_name)
        engine, *_ = deepspeed.initialize(model=lm.model, config=config)
        del sharding
    # The engine's hooks gather the weights. The model is called directly: the engine's backward wants an optimiser.
    engine.eval()

    def end_pass(_module: object, _inputs: object, output: object) -> None:
        """DeepSpeed misses the end of a pass that is cut short. It would then gather any weight that is looked at."""
        if output is None:
            engine._forward_epilogue()

    lm.model.register_forward_hook(end_pass, always_call=True)
    return lm


def leave(lockstep: Lockstep) -> None:
    """Destroy the process group that `join` formed. A calling program's own process group is left alone."""
    if lockstep is not ALONE:
        dist.destroy_process_group()
        for name in _ADDED_VARIABLES:
            del os.environ[name]
        _ADDED_VARIABLES.clear()


def _master_address(worker: Worker) -> tuple[str, str]:
    """Return the address and port of rank 0. srun does not provide them, so the address is looked up."""
    if worker.count == 1:
        return "127.0.0.1", str(free_port())
    if "SLURM_STEP_NODELIST" not in os.environ:
        raise InputError("--zero3 needs MASTER_ADDR and MASTER_PORT. Set them, or start the workers with torchrun.")
    job_id = int(os.environ["SLURM_JOB_ID"])
    step_id = int(os.environ["SLURM_STEP_ID"])
    port = 20000 + (job_id * 16 + step_id) % 10000
    return first_address(os.environ["SLURM_STEP_NODELIST"]), str(port)
