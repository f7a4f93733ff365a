"""Training from Python."""

from collections.abc import Iterable, Iterator
from itertools import chain

from steering.model.language_model import LanguageModel
from steering.model.sentences import numbered, tokenised
from trainer.engine import Engine
from trainer.recipes import FAST, MAX_LOSS, make_plan
from trainer.result import SentenceVector


def train(
    lm: LanguageModel,
    sentences: Iterable[tuple[str, str]],
    *,
    layers: Iterable[int] | None = None,
    recipe: str = FAST.name,
    max_loss: float = MAX_LOSS,
    max_steps: int | None = None,
    seed: int = 0,
    batch_tokens: int | None = None,
) -> Iterator[SentenceVector]:
    """A sentence vector for each (text, label), whatever its loss.

    They come as they finish. Each one's `id` is the sentence's place in the input, as a string.
    """
    plan = make_plan(lm, recipe, layers, max_loss, max_steps, seed)
    return chain.from_iterable(Engine(lm, plan, tokenised(lm, numbered(sentences), plan.start_ids), batch_tokens))
