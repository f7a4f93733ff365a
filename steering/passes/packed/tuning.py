"""Which matrix product is fastest for a model here. On a CPU, a trial of some milliseconds decides."""

import logging
import platform
import time
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch.nn.functional import linear

from steering.model.memory import free_bytes
from steering.noise import seeded_noise
from steering.passes.packed.int8 import Int7Linear, Int8Backward
from steering.passes.packed.linear import (
    FrozenLinear,
    MakeLinear,
    PrepackedLinear,
    Product,
    UpcastLinear,
    onednn,
    prepack,
)

log = logging.getLogger(__name__)

CONVERSION_ROWS = 48  # converting a weight to fp32 costs about as much as multiplying it with so many rows
CLEAR_GAIN = 1.25  # timings are noisy, and one machine should make the same choice each time


class Products(NamedTuple):
    linear: MakeLinear = FrozenLinear
    int8_pays: bool = False


def fastest_products(model: Any) -> Products:
    head = model.get_output_embeddings().weight
    if not head.is_cpu:
        return Products()
    if head.dtype != torch.float32:
        return half_precision_products(head.dtype)
    # The prepacked copies take up to twice the model's memory again.
    has_room = 4 * sum(weight.nbytes for weight in model.parameters()) < free_bytes(head.device)
    return Products(PrepackedLinear if has_room and has_onednn() else FrozenLinear)


@cache
def half_precision_products(dtype: torch.dtype) -> Products:
    """A processor's flags do not tell: some that have bf16 instructions are nearly twice as fast in fp32."""
    x, weight = (seeded_noise(torch.Size([rows, 1024]), "trial") for rows in (512, 1024))
    product: Product = linear
    fp32 = _seconds(partial(linear, x, weight))
    if has_onednn() and (other := _seconds(partial(onednn, x, weight, None))) * CLEAR_GAIN < fp32:
        product, fp32 = onednn, other
    x, weight = x.to(dtype), weight.to(dtype)
    native = _seconds(partial(linear, x, weight))
    int8_pays = _pays(partial(Int8Backward(weight, None).backward, x), min(native, fp32))
    if native < CLEAR_GAIN * fp32:
        return Products(FrozenLinear, int8_pays)
    return Products(partial(UpcastLinear, product=product, min_rows=CONVERSION_ROWS / (native / fp32 - 1)), int8_pays)


@cache
def int7_pays(device: torch.device, dtype: torch.dtype) -> bool:
    """For a processor without int8 instructions. The weight is as tall as a real one, to pay for rounding the input."""
    if device.type != "cpu" or dtype == torch.float32 or not has_onednn():
        return False
    x, weight = (seeded_noise(torch.Size([rows, 1024]), "trial").to(dtype) for rows in (512, 4096))
    exact, rounded = (make(weight, None) for make in (half_precision_products(dtype).linear, Int7Linear))
    return _pays(partial(rounded.forward, x), _seconds(partial(exact.forward, x)))


def _pays(rounded: Callable[[], object], exact_seconds: float) -> bool:
    try:
        return _seconds(rounded) * CLEAR_GAIN < exact_seconds
    except (AttributeError, RuntimeError) as error:  # the operators are private to torch
        log.warning("This torch's int8 product failed with %r, so the work goes on without it.", error)
        return False


@cache
def has_onednn() -> bool:
    """Its operators are private to torch, so they are tried once."""
    if not torch.backends.mkldnn.is_available() or platform.machine().lower() not in ("x86_64", "amd64"):
        return False
    try:
        x = torch.eye(2)
        return all(torch.equal(onednn(x, weight, None), x) for weight in (x, prepack(x)))
    except (AttributeError, RuntimeError) as error:
        log.warning("This torch's oneDNN product failed with %r, so its plain, often slower one is used.", error)
        return False


def _seconds(work: Callable[[], object]) -> float:
    """The best of some tries, and of fewer if they are slow."""
    times: list[float] = []
    while len(times) < 2 or (len(times) < 10 and sum(times) < 0.2):
        began = time.perf_counter()
        work()
        times.append(time.perf_counter() - began)
    return min(times)
