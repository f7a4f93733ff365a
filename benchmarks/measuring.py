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
    """Run `work`, and return its result with its time and peak memory.

    Memory is what CUDA allocated, or else the process's resident size, sampled ten times a second.
    """
    process = psutil.Process()
    finished = threading.Event()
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
    peak_bytes = torch.cuda.max_memory_allocated(device) if device.type == "cuda" else max(sizes)
    return Measured(result, seconds, peak_bytes)


class TensorBytes(TorchDispatchMode):
    """Measures the peak size of the tensors that are made inside a `with` block.

    Unlike a process's size, that does not depend on what ran before.
    """

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.peak = 0
        self._weights = {weight.untyped_storage() for weight in model.parameters()}
        self._live: WeakSet[Any] = WeakSet()

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        tensors = (leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor) and not leaf.is_mkldnn)
        storages = {tensor.untyped_storage() for tensor in tensors}
        self._live.update(storages - self._weights)
        self.peak = max(self.peak, sum(storage.nbytes() for storage in self._live))
        return result


def product_rates(device: torch.device) -> dict[str, float]:
    """Return the operations a second of each product at 512 x 2048 x 8192, and on CUDA with 16 times the rows."""
    rows = 8192 if device.type == "cuda" else 512
    x = torch.randn(rows, 2048, device=device)
    weight = torch.randn(8192, 2048, device=device)
    products = {"fp32": partial(linear, x, weight), "bf16": partial(linear, x.bfloat16(), weight.bfloat16())}
    if device.type == "cpu" and has_onednn():
        products["fp32, oneDNN"] = partial(PrepackedLinear(weight, None).forward, x)

    rates = {}
    for name, product in products.items():
        product()  # warm up
        began = _now(device)
        count = 0
        seconds = 0.0
        while seconds < RATE_SECONDS:
            for _ in range(4):
                product()
            count += 4
            seconds = _now(device) - began
        rates[name] = 2 * len(x) * weight.numel() * count / seconds
    return rates


def _now(device: torch.device) -> float:
    if device.type != "cpu":
        getattr(torch, device.type).synchronize()
    return time.perf_counter()
