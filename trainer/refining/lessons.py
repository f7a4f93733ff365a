"""A lesson is an answer, with the probabilities that its teacher gave the likeliest tokens at each position."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from steering.errors import InputError
from steering.evaluation.answering import Answerer, Question
from steering.model.continuation import answer_text, end_tokens
from steering.passes.answers import Answers, gumbel_noise
from steering.passes.batching import Batcher, decoding_batcher, default_batch_tokens
from steering.passes.cross_entropy import Distribution
from steering.passes.interface import Passes
from steering.passes.sparsity import EXACT

TOP_K, TEMPERATURE = 32, 0.7
# A vector repeats itself more than its teacher does, so a teacher loses these nats on repeating a token or a pair.
USED_TOKEN, USED_PAIR = 1.0, 3.0
# The chosen token's share of a target. With none, a vector would learn from the answers that were rejected as well.
CHOSEN = 0.7


class Lesson(NamedTuple):
    prompt: str  # without any request
    text: str
    tokens: Tensor  # [position, k]. The first column is the answer, with its end token if it has one
    probabilities: Tensor
    teacher: str = ""
    reward: float = 0.0


def sample(answerer: Answerer, questions: Sequence[Question], seed: str | None = None) -> list[Lesson]:
    """A lesson for each question. Without a seed they are greedy."""
    if not all(map(answerer.has_room, questions)):
        raise InputError(f"A prompt leaves no room for an answer in {answerer.lm.name}. Shorten it.")
    most, noise = answerer.max_new_tokens, torch.zeros(len(questions), answerer.max_new_tokens, TOP_K)
    if seed:
        noise = TEMPERATURE * gumbel_noise(noise.shape, seed)

    def work(places: list[int]) -> list[Lesson]:
        batch = [questions[place] for place in places]
        prompts, steps = list(map(answerer.asked, batch)), [list[tuple[Tensor, Tensor]]() for _ in batch]

        def choose(rows: Sequence[int], lengths: Sequence[int], logits: Tensor) -> Tensor:
            likeliest = (own.cpu() for own in logits.topk(TOP_K))
            for row, length, values, tokens in zip(rows, lengths, *likeliest, strict=True):
                values = values.float().nan_to_num() - (_penalties(answers.tokens[row], tokens) if seed else 0)
                order = (values + noise[places[row], length]).argsort(descending=True, stable=True)
                steps[row].append((tokens[order], values[order].softmax(dim=0)))
            return torch.stack([steps[row][-1][0][0] for row in rows])

        def is_enough(row: int, tokens: list[int]) -> bool:
            return answerer.has_stated(batch[row], tokens)

        answers = Answers(len(batch), end_tokens(answerer.lm), most, is_enough, choose=choose)
        answerer.decoder.fill(prompts, answerer.layers, torch.stack([own.vector for own in batch]), answers)
        tokens, odds = ([torch.stack([step[part] for step in own]) for own in steps] for part in (0, 1))
        texts = [answer_text(answerer.lm, *own).strip() for own in zip(prompts, answers.tokens, strict=True)]
        return list(map(Lesson, (str(own.prompt) for own in batch), texts, tokens, odds))

    batcher = decoding_batcher(answerer.lm, range(len(questions)), lambda at: answerer.tokens(questions[at]))
    return [lesson for batch in batcher.map(work) for lesson in batch]


def _penalties(before: list[int], candidates: Tensor) -> Tensor:
    followers = {second for first, second in pairwise(before) if first == before[-1]}
    return torch.tensor([USED_TOKEN * (own in before) + USED_PAIR * (own in followers) for own in candidates.tolist()])


def gradient(answerer: Answerer, passes: Passes, lessons: Sequence[Lesson], vectors: Tensor) -> Tensor:
    """Of the KL divergence from the lessons, each given to the bare prompt under its own vector: [layer, hidden]."""
    targets = [lesson.tokens[:, 0].tolist() for lesson in lessons]
    rows = [answerer.ids(lesson.prompt) + own[:-1] for lesson, own in zip(lessons, targets, strict=True)]

    def work(places: list[int]) -> Tensor:
        own, steering = [rows[place] for place in places], vectors[places].to(answerer.lm.device)
        scores = passes.score(own, passes.prefill(own).prefix_states, steering, [targets[at] for at in places], EXACT)
        probabilities = (1 - CHOSEN) * torch.cat([lessons[place].probabilities for place in places])
        probabilities[:, 0] += CHOSEN
        teacher = Distribution(torch.cat([lessons[place].tokens for place in places]), probabilities)
        return scores.gradient_toward(teacher).float().nan_to_num(0, 0, 0).cpu()

    budget = default_batch_tokens(answerer.lm, answerer.layers)
    batcher = Batcher([range(len(rows))], lambda place: len(rows[place]), budget, is_packed=passes.is_packed)
    return sum(batcher.map(work), torch.zeros(vectors.shape[1:]))
