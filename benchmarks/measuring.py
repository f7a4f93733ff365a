"""Time, peak memory, and the rate of this machine's matrix products."""

import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar
from weakref import WeakSet

import psutil
import torch
from torch.nn.functional import linear
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from steering.passes.linear import PrepackedLinear
from steering.passes.products import has_onednn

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


class TensorBytes(TorchDispatchMode):
    """The peak of the tensors that are made inside the block. Unlike a process's size, it owes nothing to the past."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.peak = 0
        self._weights, self._live = {own.untyped_storage() for own in model.parameters()}, WeakSet[Any]()

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        made = (own for own in tree_leaves(result) if isinstance(own, torch.Tensor) and not own.is_mkldnn)
        self._live.update({own.untyped_storage() for own in made} - self._weights)
        self.peak = max(self.peak, sum(storage.nbytes() for storage in self._live))
        return result


def product_rates(device: torch.device) -> dict[str, float]:
    """Operations a second of each product at 512 x 2048 x 8192, and on CUDA with 16 times the rows."""
    x, weight = (torch.randn(rows, 2048, device=device) for rows in (8192 if device.type == "cuda" else 512, 8192))
    products = {"fp32": partial(linear, x, weight), "bf16": partial(linear, x.bfloat16(), weight.bfloat16())}
    if device.type == "cpu" and has_onednn():
        products["fp32, oneDNN"] = partial(PrepackedLinear(weight, None).forward, x)
    rates = {}
    for name, product in products.items():
        product()
        began, count = _now(device), 0
        while (seconds := _now(device) - began) < RATE_SECONDS:
            for _ in range(4):
                product()
            count += 4
        rates[name] = 2 * len(x) * weight.numel() * count / seconds
    return rates


def _now(device: torch.device) -> float:
    if device.type != "cpu":
        getattr(torch, device.type).synchronize()
    return time.perf_counter()
