"""Chooses the matrix product for a model, from its dtype and the processor's features.

Nothing is timed. The products round differently, so a busy machine must choose as an idle one does.
"""

import logging
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch.nn.functional import linear

from steering.model.memory import free_bytes
from steering.passes.linear import (
    FrozenLinear,
    HalfLinear,
    MakeLinear,
    OneDnnLinear,
    PrepackedLinear,
    UpcastLinear,
    dot_products,
    onednn,
    prepack,
)

log = logging.getLogger(__name__)

UPCAST_ROWS = 8  # with fewer, converting the weights to fp32 costs more than it saves


class Products(NamedTuple):
    linear: MakeLinear = FrozenLinear
    int8_pays: bool = False


def fastest_products(model: Any, *, prepacks: bool = True) -> Products:
    """An fp32 model on a CPU gets faster copies of its weights if there is room, unless `prepacks` is false."""
    head = model.get_output_embeddings().weight
    if not head.is_cpu:
        return Products()
    if head.dtype != torch.float32:
        return half_precision_products(head.dtype)
    if not has_onednn():
        return Products()
    return Products(PrepackedLinear if prepacks and _has_room(model) else OneDnnLinear)


def _has_room(model: Any) -> bool:
    """The two prepacked copies may take half of the free memory. They change no number, so that may decide."""
    model_bytes = sum(weight.nbytes for weight in model.parameters())
    copied_bytes = 2 * model_bytes
    return 2 * copied_bytes < free_bytes(torch.device("cpu"))


def half_precision_products(dtype: torch.dtype) -> Products:
    is_amd = _has("sse4a")  # no other maker's processors have it
    # Without AMX, Intel's bf16 instructions are slower than its fp32 ones.
    has_fast_bf16 = _has("amx_bf16") or (is_amd and _has("avx512_bf16"))
    is_fast = _has("amx_fp16") if dtype == torch.float16 else has_fast_bf16
    if is_fast:
        return Products(HalfLinear if has_dot_products(dtype) else FrozenLinear)
    fp32_product = onednn if is_amd and has_onednn() else linear
    upcast = partial(UpcastLinear, product=fp32_product, min_rows=UPCAST_ROWS)
    return Products(upcast, int8_pays=_has("avx512_vnni") and has_int8())


@cache
def has_onednn() -> bool:
    def multiplies_rightly() -> bool:
        identity = torch.eye(2)
        weights = (identity, prepack(identity))
        return all(torch.equal(onednn(identity, weight, None), identity) for weight in weights)

    return torch.backends.mkldnn.is_available() and _has("avx2") and _works("oneDNN", multiplies_rightly)


@cache
def has_dot_products(dtype: torch.dtype) -> bool:
    ones = torch.ones(1, 4096, dtype=dtype)  # A sum in half precision would stop short of this count.
    return _works("dot", lambda: dot_products(ones, ones).item() == ones.numel())


@cache
def has_int8() -> bool:
    x = torch.eye(32, dtype=torch.int8)
    return _works("int8", lambda: torch.equal(torch._int_mm(x, x), x.int()))


def _has(feature: str) -> bool:
    """ATEN_CPU_CAPABILITY may hold torch to less than the processor has."""
    is_usable = not feature.startswith(("avx512", "amx")) or torch.backends.cpu.get_cpu_capability() == "AVX512"
    return is_usable and bool(torch.cpu.get_capabilities().get(feature))


def _works(name: str, trial: Callable[[], bool]) -> bool:
    """These operators are private to torch, and may go."""
    try:
        return trial()
    except (AttributeError, RuntimeError) as error:
        log.warning("This torch's %s product failed with %r, so its plain, often slower one is used.", name, error)
        return False
