"""Time, peak memory, and the rate of this machine's matrix products."""

import threading
import time
from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

import psutil
import torch

T = TypeVar("T")

RATE_SECONDS = 2


class Measured(NamedTuple, Generic[T]):
    result: T
    seconds: float
    peak_bytes: int


def measure(work: Callable[[], T], device: torch.device) -> Measured[T]:
    """Memory is what CUDA allocated, or else the process's resident size, sampled ten times a second."""
    process, finished = psutil.Process(), threading.Event()
    sizes = [process.memory_info().rss]

    def watch() -> None:
        while not finished.wait(0.1):
            sizes.append(process.memory_info().rss)

    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
    threading.Thread(target=watch, daemon=True).start()
    began = _now(device)
    result = work()
    seconds = _now(device) - began
    finished.set()
    return Measured(result, seconds, torch.cuda.max_memory_allocated(device) if device.type == "cuda" else max(sizes))


def product_rates(device: torch.device) -> dict[str, float]:
    """Operations a second of torch's `linear`, by dtype: at 512 x 2048 x 8192, and on CUDA with 16 times the rows."""
    rates = {}
    for name, dtype in (("fp32", torch.float32), ("bf16", torch.bfloat16)):
        tokens = 8192 if device.type == "cuda" else 512
        x, weight = (torch.randn(rows, 2048, device=device, dtype=dtype) for rows in (tokens, 8192))
        torch.nn.functional.linear(x, weight)
        began, count = _now(device), 0
        while (seconds := _now(device) - began) < RATE_SECONDS:
            for _ in range(4):
                torch.nn.functional.linear(x, weight)
            count += 4
        rates[name] = 2 * tokens * weight.numel() * count / seconds
    return rates


def _now(device: torch.device) -> float:
    if device.type != "cpu":
        getattr(torch, device.type).synchronize()
    return time.perf_counter()
