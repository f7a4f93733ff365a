"""Recording activations: a layer's unsteered output for start context + sentence."""

from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from steering.errors import InputError
from steering.model.architecture import choose_layers
from steering.model.language_model import LanguageModel
from steering.model.sentences import Labelled, Sentence, numbered, tokenised
from steering.model.start import start_context
from steering.passes.batching import ALONE, Batcher, Lockstep, default_batch_tokens, positions, sorted_windows
from steering.passes.selection import SelectedPath, for_recording
from steering.vector import LabelledVector

POOLINGS = ("last", "mean")


@dataclass(frozen=True, kw_only=True, eq=False)
class Activation(LabelledVector):
    id: str
    text: str
    start_ids: tuple[int, ...] = ()
    token_ids: list[int]


def record(
    lm: LanguageModel,
    sentences: Iterable[Labelled],
    *,
    layers: Iterable[int] | None = None,
    pooling: str = "last",
    batch_tokens: int | None = None,
) -> Iterator[Activation]:
    """Return an iterator over the activation of each sentence.

    The activations come grouped by length. The `id` of each is its sentence's index in the input, as a string.

    Args:
        lm: The frozen model.
        sentences: Pairs of text and label, which are read lazily. A third item is a prompt or a list of messages,
            which the text answers.
        layers: The blocks whose output is recorded, from 0. By default three, at 60% of the depth.
        pooling: "last" takes a sentence's last token, and "mean" the mean over its tokens.
        batch_tokens: The size of a batch. By default it suits the device.
    """
    if pooling not in POOLINGS:
        raise InputError(f"Unknown pooling {pooling!r}. Choose from: {', '.join(POOLINGS)}.")
    chosen_layers = choose_layers(layers, lm.depth)
    start_ids = start_context(lm, chosen_layers)
    stream = tokenised(lm, numbered(sentences), start_ids)
    batches = record_batches(lm, stream, chosen_layers, start_ids, pooling, batch_tokens)
    return (activation for batch in batches for activation in batch)


def record_batches(
    lm: LanguageModel,
    sentences: Iterable[Sentence],
    layers: Sequence[int],
    start_ids: Sequence[int],
    pooling: str,
    batch_tokens: int | None = None,
    lockstep: Lockstep = ALONE,
    path: SelectedPath | None = None,
    done: Container[str] = (),
) -> Iterator[list[Activation]]:
    """Yield a list of activations for each forward pass, skipping the sentences whose ids are in `done`.

    A process that only keeps step with others yields empty lists.
    """
    path = path or for_recording(lm, layers)
    passes = path.passes

    def activations(batch: list[Sentence]) -> list[Activation]:
        rows = [[*sentence.start_ids, *sentence.token_ids] for sentence in batch]
        if not rows:  # a process that only keeps step must still run a forward pass
            rows = [list(start_ids)]
        residuals = passes.prefill(rows, record=True).residuals
        return pooled(lm, layers, batch, residuals, pooling)

    def not_done(window: Iterable[Sentence]) -> list[Sentence]:
        return [sentence for sentence in window if sentence.id not in done]

    windows = (not_done(window) for window in sorted_windows(sentences, lm.device))
    budget = batch_tokens or default_batch_tokens(lm)
    batcher = Batcher(
        windows, positions, budget, is_packed=passes.is_packed, lockstep=lockstep, mostly_repeats=path.sharing
    )
    return batcher.map(activations)


def pooled(
    lm: LanguageModel, layers: Sequence[int], sentences: Sequence[Sentence], residuals: Sequence[Tensor], pooling: str
) -> list[Activation]:
    """Pool each sentence's residuals, [position, layer, hidden], whose last positions are the sentence's tokens."""
    if not sentences:
        return []
    pooled_rows = []
    for sentence, row in zip(sentences, residuals, strict=True):
        sentence_residuals = row[-len(sentence.token_ids) :]
        pooled_rows.append(sentence_residuals[-1] if pooling == "last" else sentence_residuals.mean(dim=0))
    vectors = torch.stack(pooled_rows).cpu()
    return [
        Activation(method="activation", model=lm.name, layers=tuple(layers), **sentence.as_stored(), vector=vector)
        for sentence, vector in zip(sentences, vectors, strict=True)
    ]
