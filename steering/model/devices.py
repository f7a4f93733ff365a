"""Where a model runs, in what precision, and how much fits."""

import psutil
import torch

from steering.errors import InputError

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


def choose_device(name: str | torch.device | None = None) -> torch.device:
    """The device asked for, checked; by default CUDA, then Apple's MPS, then the CPU."""
    counts = {"cuda": torch.cuda.device_count(), "mps": int(torch.backends.mps.is_available()), "cpu": 1}
    present = [kind for kind, count in counts.items() if count]
    if name is None or name == "auto":
        return torch.device(present[0])
    kind, _, index = str(name).partition(":")
    if kind not in present or (index and not (index.isdecimal() and int(index) < counts[kind])):
        choices = [f"{kind}:0 to {kind}:{counts[kind] - 1}" if counts[kind] > 1 else kind for kind in present]
        raise InputError(f"There is no device {str(name)!r} here. Choose from: {', '.join(choices)}.")
    return torch.device(name)


def choose_dtype(name: str | torch.dtype | None, device: torch.device) -> torch.dtype:
    """The dtype asked for, checked; by default half precision on CUDA and float32 elsewhere."""
    if name is None or name == "auto":
        if device.type != "cuda":
            return torch.float32
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    if dtype_name(name) not in DTYPES:
        raise InputError(f"Unknown dtype {name!r}. Choose from: {', '.join(DTYPES)}.")
    return DTYPES[dtype_name(name)]


def dtype_name(dtype: str | torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def free_bytes(device: torch.device) -> int:
    """MPS shares the machine's memory."""
    if device.type == "cuda":
        held = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + held
    return psutil.virtual_memory().available + psutil.swap_memory().free


def default_batch_tokens(device: torch.device) -> int:
    """Enough tokens to keep the matrix products busy. A batch that does not fit is halved."""
    return {"cuda": 8192, "mps": 1024}.get(device.type, 512)


def is_out_of_memory(error: BaseException) -> bool:
    # Only CUDA has an error class for it; the CPU and MPS allocators raise a plain RuntimeError.
    phrases = ("out of memory", "can't allocate memory", "not enough memory", "alloc_failed")
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or (
        isinstance(error, RuntimeError) and any(phrase in str(error).lower() for phrase in phrases)
    )
