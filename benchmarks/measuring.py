"""Time, peak memory, and the rate of this machine's matrix products."""

import threading
import time
from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

import psutil
import torch

from steering.passes.packed.linear import prepack

T = TypeVar("T")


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


def product_rates(tokens: int, width: int, device: torch.device, dtype: torch.dtype) -> dict[str, float]:
    """Operations a second of one warm [tokens, width] by [width, 4 * width] product, for each way of doing it."""
    x, weight = (torch.randn(rows, width, device=device, dtype=dtype) for rows in (tokens, 4 * width))
    transposed = weight.T.contiguous()
    products = {"linear": lambda x: torch.nn.functional.linear(x, weight), "pre-transposed": lambda x: x @ transposed}
    if device.type == "cpu" and dtype == torch.float32:
        products["laid out"] = prepack(weight)

    rates = {}
    for name, product in products.items():
        product(x)
        began, count = _now(device), 0
        while (seconds := _now(device) - began) < 1:
            for _ in range(10):
                product(x)
            count += 10
        rates[name] = 2 * tokens * weight.numel() * count / seconds
    return rates


def _now(device: torch.device) -> float:
    if device.type != "cpu":
        getattr(torch, device.type).synchronize()
    return time.perf_counter()
