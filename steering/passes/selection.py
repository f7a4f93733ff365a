"""Chooses the fastest path that gives the model's own numbers."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import torch

from steering.errors import InputError
from steering.model.language_model import LanguageModel, require_generating
from steering.model.sentences import Sentence
from steering.passes.batching import has_prompt_of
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
        """Whether a first pass over both reads most of their tokens once."""
        return self.passes.shares_prefixes and has_prompt_of(sentence, other)

    def __str__(self) -> str:
        path = f"the {self.passes.name} path" + ", with its backward pass in int8" * self.is_int8
        return f"{path}, because {self.why_slow}" if self.why_slow else path


def for_recording(lm: LanguageModel, layers: Sequence[int]) -> SelectedPath:
    samples = _samples(lm, layers)
    return _fastest(lm, layers, lambda passes: any(own.residuals_agree(passes) for own in samples))


@torch.inference_mode(False)
def for_training(
    lm: LanguageModel, layers: Sequence[int], sparsity: Sparsity, *, allow_int8: bool = False
) -> SelectedPath:
    require_generating(lm)
    if any(weight.is_inference() for weight in lm.model.parameters()):
        raise InputError(f"{lm.name} was loaded under torch.inference_mode(), and passes no gradient. Load it outside.")
    quantiser = getattr(lm.model, "hf_quantizer", None)
    if quantiser and not quantiser.is_trainable:
        raise InputError(
            f"{lm.name} is quantised in a way that passes no gradient, so no vector can be trained on it. "
            "Use the unquantised model, or one quantised with bitsandbytes."
        )
    samples = _samples(lm, layers)
    choice = (allow_int8 and _in_int8(lm, layers, samples[0], sparsity)) or _fastest(
        lm, layers, lambda passes: any(own.scores_agree(passes, sparsity) for own in samples)
    )
    if choice.why_slow:  # the packed path's gradient owes nothing to autograd, and has just agreed with it
        samples[0].require_true_gradient(choice.passes)
    return choice


def _samples(lm: LanguageModel, layers: Sequence[int]) -> list[CheckRows]:
    """Rounding may send a token to another expert, so a mixture gets several tries. A wrong path fails them all."""
    has_experts = any("expert" in name for name, _ in lm.model.named_modules())
    return [CheckRows(lm, PlainModel(lm, layers), draw) for draw in range(4 if has_experts else 1)]


def _in_int8(lm: LanguageModel, layers: Sequence[int], sample: CheckRows, sparsity: Sparsity) -> SelectedPath | None:
    """The fastest path with its backward pass in int8, if that pays and passes its check."""
    if not is_plain(lm.model.get_output_embeddings()) or not (products := fastest_products(lm.model)).int8_pays:
        return None
    why_slow = why_not_packed(lm.model)
    passes = (GeneralModel if why_slow else PackedModel)(lm, layers, partial(Int8Backward, forward=products.linear))
    with suppress(Exception):  # the check of the exact products meets the same fault, and reports it
        if sample.scores_agree(passes, sparsity, rounded_like=torch.bfloat16):  # both have 8 bits
            return SelectedPath(passes, why_slow, is_int8=True)
    return None


def _fastest(lm: LanguageModel, layers: Sequence[int], check: Callable[[Passes], bool]) -> SelectedPath:
    why_slow = why_not_packed(lm.model)
    kinds = [GeneralModel] if why_slow else [PackedModel, GeneralModel]
    passes, fault = first_that_passes(kinds, lambda kind: kind(lm, layers), check)
    return SelectedPath(passes or PlainModel(lm, layers), fault or why_slow)
