"""Refining from Python."""

import logging
from collections.abc import Iterable

from steering.errors import InputError
from steering.evaluation import EMBEDDING_MODEL
from steering.evaluation.answering import progress
from steering.model.language_model import LanguageModel, require_generating
from steering.style import StyleVector
from trainer.refining.material import material
from trainer.refining.refiner import ROUNDS, Refiner, Task
from trainer.refining.reward import JUDGE, CorpusRewards, Reward

log = logging.getLogger(__name__)


def refine(
    lm: LanguageModel,
    style: StyleVector,
    sentences: Iterable[tuple[str, str]] | None = None,
    *,
    reward: Reward | None = None,
    request: str = "",
    prompts: Iterable[str] | None = None,
    template: str | None = None,
    system: str | None = None,
    rounds: int | None = None,
    seed: int = 0,
    embedding_model: str = EMBEDDING_MODEL,
) -> StyleVector:
    """Distil the model's best answers in a style into a vector on every layer. Use the result at its `strength`.

    Where held-out prompts do not favour the refined vector, the result is the starting one, and its
    `refining.improved` is false.

    Args:
        lm: The frozen model.
        style: The vector that steers the first teacher.
        sentences: Pairs of text and label, of the vector's class and others. The default reward learns the style there.
        reward: In place of `sentences`, a function from a list of prompts and a list of their answers to a number for
            each. Higher is better, on any scale. Lost facts count against a vector under any reward.
        request: Words for the style, such as "Answer like a pirate." The model that is asked so is a second teacher.
        prompts: Those to train on, of which some are held out. By default, the bundled ones.
        template: "alpaca", "none", or a file that holds {prompt}. By default, the model's chat template.
        system: A system prompt.
        rounds: The teachers answer in the first, and the vector itself in each later one. By default 2.
        seed: Decides the samples.
        embedding_model: With which the default reward reads the style and the subject of an answer.
    """
    require_generating(lm)
    if (sentences is None) == (reward is None):
        raise InputError("Give either labelled sentences, for the default reward, or a reward of your own.")
    style.require_fit(lm.model.config, lm.name)
    refiner = Refiner(lm, material(prompts), template, system, seed)
    judge, label = "custom" if reward else JUDGE, str(style.label)
    if not reward:
        given = () if sentences is None else sentences
        reward = CorpusRewards(refiner.answerer, given, refiner.plain, embedding_model).toward(label)
    task, state = Task(style, reward, request, rounds=ROUNDS if rounds is None else rounds), refiner.first_state()
    with progress("Refining", task.rounds, "rounds") as bar:
        for state in refiner.rounds(task, state):  # noqa: B020
            bar.update(state.rounds - bar.n)
    refined = refiner.result(task, state, judge)
    if refined.refining and not refined.refining.improved:
        log.warning("Held-out prompts do not favour the refined vector for %r, so the starting one is kept.", label)
    return refined
