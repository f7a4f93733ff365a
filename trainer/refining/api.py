"""Refining from Python."""

import logging
from collections.abc import Iterable

from steering.errors import InputError
from steering.evaluation import EMBEDDING_MODEL
from steering.model.language_model import LanguageModel, require_generating
from steering.model.prompts import Prompt
from steering.style import StyleVector
from trainer.recipes import REFINING_ROUNDS
from trainer.refining.material import Exchange, material
from trainer.refining.refiner import Refiner, Task, no_start
from trainer.refining.reward import JUDGE, CorpusRewards, Reward

log = logging.getLogger(__name__)


def refine(
    lm: LanguageModel,
    style: StyleVector | str,
    sentences: Iterable[tuple[str, str]] | None = None,
    *,
    replies: Iterable[tuple[Prompt, str]] = (),
    request: str = "",
    reward: Reward | None = None,
    prompts: Iterable[str] | None = None,
    template: str | None = None,
    system: str | None = None,
    rounds: int | None = None,
    seed: int = 0,
    embedding_model: str = EMBEDDING_MODEL,
) -> StyleVector:
    """Fit a vector on every layer to whole answers in a style. Use the result at its `strength`, which is 1.

    If held-out answers show that the vector does harm, the result has a `strength` of 0, and is the starting vector if
    there was one. Then `usable` and `refining.improved` are false, and `refining.advice` says why.

    Args:
        lm: The frozen model.
        style: A name for the style. With `sentences` or a `reward` it is a vector, which steers a teacher.
        sentences: Pairs of text and label, of the vector's class and others. A judge that learns the style there
            chooses among the answers.
        replies: Pairs of a prompt and a reply to it in the style. A prompt is a text, or a chat's messages.
        request: Words for the style, such as "Answer like a pirate.", or a whole system prompt.
        reward: In place of `sentences`, a function from a list of prompts and a list of their answers to a number for
            each. Higher is better, on any scale. Loops and lost facts count against a vector under any reward.
        prompts: The prompts to train on, of which some are held out. By default, the bundled ones.
        template: "alpaca", "none", or a file that holds {prompt}. By default, the model's chat template.
        system: A system prompt under which the vector will be used.
        rounds: The teachers answer in the first, and the vector itself in each later one. By default 2.
        seed: Decides the samples.
        embedding_model: The model with which the judge of `sentences` reads an answer's style and subject.
    """
    require_generating(lm)
    exchanges = [_exchange(pair) for pair in replies]
    if sentences is not None and reward:
        raise InputError("Give either labelled sentences, for the default reward, or a reward of your own.")
    steers = isinstance(style, StyleVector) and (sentences is not None or reward is not None)
    if not (exchanges or request or steers):
        raise InputError("Give replies, a request, or a vector with either labelled sentences or a reward of your own.")
    start = no_start(lm, style) if isinstance(style, str) else style
    start.require_fit(lm.model.config, lm.name)

    refiner = Refiner(lm, material(prompts), template, system, seed)
    judge = "custom" if reward else ""
    if sentences is not None:
        rewards = CorpusRewards(refiner.answerer, sentences, refiner.held_out.unsteered, embedding_model)
        judge = JUDGE
        reward = rewards.toward(str(start.label))
    if rounds is None:
        rounds = REFINING_ROUNDS
    task = Task(start, exchanges, request, steers, reward, judge, rounds)

    state = refiner.first_state()
    with refiner.showing_progress("Refining", task, state):
        while state.rounds < task.rounds:
            state = refiner.after_round(task, state)
        refined = refiner.result(task, state)
    if refined.refining and refined.refining.advice:
        log.warning("For %r: %s", start.label, refined.refining.advice)
    return refined


def _exchange(pair: tuple[Prompt, str]) -> Exchange:
    is_pair = isinstance(pair, tuple | list) and len(pair) == 2
    if not is_pair or not pair[0] or not isinstance(pair[1], str) or not pair[1].strip():
        raise InputError("Give each of the replies as a pair of a prompt and its reply. Neither may be empty.")
    return Exchange(pair[0], pair[1].strip())
