"""Where a model runs, and in what precision."""

from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from steering.errors import InputError
from steering.model.dtype_names import DTYPE_NAMES, dtype_name

DTYPES = {name: getattr(torch, name) for name in DTYPE_NAMES.values()}


def choose_device(name: str | torch.device | None = None) -> torch.device:
    """Check and return the device. The default is CUDA, then Apple's MPS, then the CPU."""
    counts = {"cuda": torch.cuda.device_count(), "mps": int(torch.backends.mps.is_available()), "cpu": 1}
    present = [kind for kind, count in counts.items() if count]
    if name is None or name == "auto":
        name = present[0]
    kind, _, index = str(name).partition(":")
    has_valid_index = not index or (index.isdecimal() and int(index) < counts.get(kind, 0))
    if kind not in present or not has_valid_index:
        choices = [f"{kind}:0 to {kind}:{counts[kind] - 1}" if counts[kind] > 1 else kind for kind in present]
        raise InputError(f"There is no device {str(name)!r} here. Choose from: {', '.join(choices)}.")
    if kind == "cuda" and not torch.cuda.is_available():  # the count comes from NVML, which any driver serves
        raise InputError(
            f"There is a GPU, but CUDA does not start. Its driver may be too old for torch {torch.__version__}. "
            "Update the driver, install a torch that was built for it, or give --device cpu."
        )
    return torch.device(name)


def choose_dtype(name: str | torch.dtype | None, device: torch.device) -> torch.dtype:
    """Check and return the dtype. The default is half precision on CUDA, and float32 elsewhere."""
    if name is None or name == "auto":
        if device.type != "cuda":
            return torch.float32
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    if dtype_name(name) not in DTYPES:
        raise InputError(f"Unknown dtype {name!r}. Choose from: {', '.join(DTYPE_NAMES)}.")
    return DTYPES[dtype_name(name)]


def without_cudnn_attention() -> Any:
    """Return a context manager or decorator that turns cuDNN's attention off.

    cuDNN plans anew for each shape, which takes up to a second, and our shapes vary.
    """
    return sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])
