"""Training from Python."""

from collections.abc import Iterable, Iterator
from itertools import chain

from steering.model.language_model import LanguageModel, require_generating
from steering.model.sentences import Labelled, numbered, tokenised
from trainer.engine import Engine, SentenceVector
from trainer.plan import make_plan
from trainer.recipes import FAST, MAX_LOSS


def train(
    lm: LanguageModel,
    sentences: Iterable[Labelled],
    *,
    layers: Iterable[int] | None = None,
    recipe: str = FAST.name,
    max_loss: float = MAX_LOSS,
    max_steps: int | None = None,
    seed: int = 0,
    batch_tokens: int | None = None,
) -> Iterator[SentenceVector]:
    """Train a sentence vector for each sentence, and yield it whatever its loss.

    The vectors come as they finish. Each one's `id` is the sentence's place in the input, as a string.

    Args:
        lm: The frozen model.
        sentences: Pairs of text and label, which are read lazily. A third item is a prompt or a list of messages,
            which the text answers.
        layers: The blocks to steer, from 0. By default three, at 60% of the depth.
        recipe: "fast", or "paper" for the settings of Konen et al.
        max_loss: Under `fast`, a sentence trains until it is reproduced with a summed loss below this, in nats.
        max_steps: The most for one sentence. By default 100, or 400 under `paper`.
        seed: Decides the random start of `paper`. `fast` starts from zero.
        batch_tokens: The size of a batch. By default it suits the device.
    """
    require_generating(lm)
    plan = make_plan(lm, recipe, layers, max_loss, max_steps, seed)
    tokenised_sentences = tokenised(lm, numbered(sentences), plan.start_ids)
    engine = Engine(lm, plan, tokenised_sentences, batch_tokens)
    return chain.from_iterable(engine)
