"""The loss: how far a steered model is from continuing the start context with the sentence."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

from steering.model.sentences import Sentence
from steering.passes.interface import Passes
from steering.passes.packing import Packing, Rows
from trainer.plan import Plan


class Score(NamedTuple):
    loss: Tensor  # [row], the sum of the tokens' cross-entropies, in nats and fp32
    exact: Tensor  # [row], whether every token is the model's first choice
    gradient: Callable[[list[int]], Tensor]  # of the loss of these rows, in ascending order: [row, layer, hidden]


def teacher_forced(sentences: Sequence[Sentence]) -> Rows:
    """Return what the model reads: the start context or the prompt, then all of the sentence but its last token.

    If each token is the first choice after the true ones before it, greedy decoding gives the sentence. So one pass
    does the work of generating it token by token.
    """
    return [[*sentence.start_ids, *sentence.token_ids[:-1]] for sentence in sentences]


def score(
    passes: Passes, plan: Plan, sentences: Sequence[Sentence], prefix_states: Sequence[Tensor], vectors: Tensor
) -> Score:
    """Score each sentence under its row of `vectors`, [row, layer, hidden]."""
    targets = [sentence.token_ids for sentence in sentences]
    scores = passes.score(teacher_forced(sentences), prefix_states, vectors, targets, plan.recipe.sparsity)
    by_row = Packing([len(tokens) for tokens in targets], vectors.device)
    loss = by_row.sum_rows(scores.losses)
    exact = by_row.pad(scores.is_first_choice).all(dim=1)
    return Score(loss, exact, scores.gradient)
