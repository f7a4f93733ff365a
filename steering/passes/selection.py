"""Chooses the fastest path that gives the model's own numbers."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import torch

from steering.errors import InputError
from steering.model.language_model import LanguageModel, require_generating
from steering.model.sentences import Sentence
from steering.passes.batching import share_long_prompt
from steering.passes.general import GeneralModel, PlainModel
from steering.passes.int8 import Int8Backward
from steering.passes.interface import Passes
from steering.passes.packed.families import why_not_packed
from steering.passes.packed.model import PackedModel
from steering.passes.packed_linears import is_plain
from steering.passes.products import fastest_products
from steering.passes.self_check import CheckRows, first_that_passes
from steering.passes.sparsity import Sparsity


class SelectedPath(NamedTuple):
    passes: Passes
    why_slow: str | None
    is_int8: bool = False

    def sharing(self, sentence: Sentence, other: Sentence) -> bool:
        """Return whether a first pass over both sentences reads most of their tokens only once."""
        return self.passes.shares_prefixes and share_long_prompt(sentence, other)

    def __str__(self) -> str:
        text = f"the {self.passes.name} path"
        if self.is_int8:
            text += ", with its backward pass in int8"
        if self.why_slow:
            text += f", because {self.why_slow}"
        return text


def for_recording(lm: LanguageModel, layers: Sequence[int]) -> SelectedPath:
    samples = _check_samples(lm, layers)

    def residuals_agree(passes: Passes) -> bool:
        return any(sample.residuals_agree(passes) for sample in samples)

    return _fastest_path(lm, layers, residuals_agree)


@torch.inference_mode(False)
def for_training(
    lm: LanguageModel, layers: Sequence[int], sparsity: Sparsity, *, allow_int8: bool = False
) -> SelectedPath:
    _require_trainable(lm)
    samples = _check_samples(lm, layers)

    def scores_agree(passes: Passes) -> bool:
        return any(sample.scores_agree(passes, sparsity) for sample in samples)

    path = _int8_path(lm, layers, samples[0], sparsity) if allow_int8 else None
    if path is None:
        path = _fastest_path(lm, layers, scores_agree)
    # The packed path needs no finite differences: its gradient is written by hand, and has just agreed with autograd.
    if path.why_slow:
        samples[0].require_true_gradient(path.passes)
    return path


def _require_trainable(lm: LanguageModel) -> None:
    require_generating(lm)
    if any(weight.is_inference() for weight in lm.model.parameters()):
        raise InputError(f"{lm.name} was loaded under torch.inference_mode(), and passes no gradient. Load it outside.")
    quantiser = getattr(lm.model, "hf_quantizer", None)
    if quantiser and not quantiser.is_trainable:
        raise InputError(
            f"{lm.name} is quantised in a way that passes no gradient, so no vector can be trained on it. "
            "Use the unquantised model, or one quantised with bitsandbytes."
        )


def _check_samples(lm: LanguageModel, layers: Sequence[int]) -> list[CheckRows]:
    """Return the samples for the self-check, of which a path must pass one.

    Rounding may send a token to another expert, so a mixture of experts gets several. A wrong path fails them all.
    """
    has_experts = any("expert" in name for name, _ in lm.model.named_modules())
    count = 4 if has_experts else 1
    return [CheckRows(lm, PlainModel(lm, layers), draw) for draw in range(count)]


def _int8_path(lm: LanguageModel, layers: Sequence[int], sample: CheckRows, sparsity: Sparsity) -> SelectedPath | None:
    """Return the fastest path with its backward pass in int8, if int8 is faster here and passes its check."""
    if not is_plain(lm.model.get_output_embeddings()):
        return None
    products = fastest_products(lm.model)
    if not products.int8_pays:
        return None
    why_slow = why_not_packed(lm.model)
    path_class = GeneralModel if why_slow else PackedModel
    passes = path_class(lm, layers, partial(Int8Backward, forward=products.linear))
    with suppress(Exception):  # the check of the exact products meets the same fault, and reports it
        if sample.scores_agree(passes, sparsity, rounded_like=torch.bfloat16):  # int8 and bf16 both keep 8 bits
            return SelectedPath(passes, why_slow, is_int8=True)
    return None


def _fastest_path(lm: LanguageModel, layers: Sequence[int], check: Callable[[Passes], bool]) -> SelectedPath:
    why_slow = why_not_packed(lm.model)
    kinds = [GeneralModel] if why_slow else [PackedModel, GeneralModel]
    passes, fault = first_that_passes(kinds, lambda kind: kind(lm, layers), check)
    return SelectedPath(passes or PlainModel(lm, layers), fault or why_slow)
