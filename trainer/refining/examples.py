"""An example is a bare prompt, a whole answer, and a target distribution for each of the answer's tokens."""

import sys
from collections import defaultdict
from collections.abc import Sequence, Set
from typing import NamedTuple

import torch
from torch import Tensor

from steering.evaluation.answering import Answerer
from steering.evaluation.facts import Fact
from steering.model.architecture import context_length
from steering.model.continuation import answer_text, decode, end_tokens
from steering.model.prompts import Prompt
from steering.passes.answers import gumbel_noise, sampling
from steering.passes.batching import Batcher, decoding_batcher, default_batch_tokens
from steering.passes.cross_entropy import Distribution
from steering.passes.packed.decoder import PackedDecoder
from trainer.refining.material import Exchange
from trainer.refining.teachers import Teacher

ANSWER_TOKENS = 64
TOP_K = 32  # the candidates for each token, in sampling and in a target
REPLY_TOKENS = 256  # of a user's reply. The rest of a longer one is not fitted
# A target goes past its teacher, by this share of the nats that the teacher's context or vector adds to each token.
GUIDANCE = 0.5
MOST_GUIDED_NATS = 4.0
# A student has its teacher's faults, and worse. So a token that would lead to one loses these nats in a target.
PENALTY_NATS = 3.0


class Exercise(NamedTuple):
    prompt: Prompt
    fact: Fact | None = None  # the right answer, if it has one


class Sample(NamedTuple):
    """An answer that a teacher or the student has written."""

    exercise: Exercise
    author: Teacher
    tokens: list[int]  # without an end token
    text: str

    @property
    def is_finished(self) -> bool:
        return len(self.tokens) < ANSWER_TOKENS

    @property
    def is_right(self) -> bool:
        return self.exercise.fact is not None and self.exercise.fact.is_stated_in(self.text)


class Example(NamedTuple):
    prompt_ids: list[int]
    targets: Distribution  # its first column of tokens is the answer

    @property
    def answer_ids(self) -> list[int]:
        return self.targets.tokens[:, 0].tolist()

    @property
    def length(self) -> int:
        return len(self.prompt_ids) + len(self.targets.tokens)

    def trusting_its_answer(self, share: float) -> "Example":
        """Return the example with this share of each target moved to the answer's own token."""
        probabilities = (1 - share) * self.targets.probabilities
        probabilities[:, 0] += share
        return Example(self.prompt_ids, Distribution(self.targets.tokens, probabilities))

    def penalising_repeats(self) -> "Example":
        """Return the example with less probability on each token that would repeat a pair of tokens of its answer."""
        answer = self.answer_ids
        followers = defaultdict[int | None, set[int]](set)
        would_repeat = []
        for previous, written, candidates in zip([None, *answer], answer, self.targets.tokens.tolist(), strict=False):
            would_repeat.append([token in followers[previous] for token in candidates])
            followers[previous].add(written)
        return self._penalising(torch.tensor(would_repeat))

    def penalising_openings(self, openings: Set[int]) -> "Example":
        """Return the example with less probability on these first tokens, other than its answer's own."""
        others = openings - {self.answer_ids[0]}
        is_penalised = torch.zeros(self.targets.tokens.shape, dtype=torch.bool)
        is_penalised[0] = torch.tensor([token in others for token in self.targets.tokens[0].tolist()])
        return self._penalising(is_penalised)

    def _penalising(self, is_penalised: Tensor) -> "Example":
        weights = self.targets.probabilities * (-PENALTY_NATS * is_penalised).exp()
        probabilities = weights / weights.sum(dim=1, keepdim=True)
        return Example(self.prompt_ids, Distribution(self.targets.tokens, probabilities))


class ExampleWriter:
    """Samples answers from the model, and makes examples of those and of a user's replies."""

    def __init__(self, answerer: Answerer) -> None:
        self._answerer = answerer
        self._lm = answerer.lm
        self.context = context_length(self._lm.model.config) or sys.maxsize
        self._end_of_turn = [*self._lm.chat.end_tokens, *end_tokens(self._lm)][:1]  # a model may have none

    def has_room(self, teacher: Teacher, exercise: Exercise) -> bool:
        return len(self._context_ids(teacher, exercise)) + ANSWER_TOKENS <= self.context

    def cut_like_a_sample(self, text: str) -> str:
        [tokens] = self._lm.encode([text])
        return decode(self._lm, tokens[:ANSWER_TOKENS])

    def from_reply(self, exchange: Exchange) -> Example:
        """Return the example whose targets are the reply's own tokens, and then the end of the turn."""
        [reply_ids] = self._lm.encode([exchange.reply])
        answer = torch.tensor([*reply_ids, *self._end_of_turn][:REPLY_TOKENS])
        tokens = answer[:, None].expand(-1, TOP_K)
        example = Example(self._answerer.ids(exchange.prompt), Distribution(tokens, torch.zeros(tokens.shape)))
        return example.trusting_its_answer(1)

    def sample(self, author: Teacher, exercises: Sequence[Exercise], seed: str) -> list[Sample]:
        """Have `author` answer each exercise. The answers depend on the seed, and not on how they are batched."""
        contexts = [self._context_ids(author, exercise) for exercise in exercises]
        noise = author.temperature * gumbel_noise((len(exercises), ANSWER_TOKENS, TOP_K), seed)

        def answer(rows: list[int]) -> list[list[int]]:
            prompts = [contexts[row] for row in rows]
            vectors = author.vector.expand(len(rows), -1, -1)
            choose = sampling(noise[rows])
            return self._answerer.decoder.answers(prompts, self._answerer.layers, vectors, ANSWER_TOKENS, choose=choose)

        batcher = decoding_batcher(self._lm, range(len(contexts)), lambda row: len(contexts[row]) + ANSWER_TOKENS)
        answers = [tokens for batch in batcher.map(answer) for tokens in batch]
        return [
            Sample(exercise, author, tokens, answer_text(self._lm, context, tokens).strip())
            for exercise, context, tokens in zip(exercises, contexts, answers, strict=True)
        ]

    def likelier_under(self, vector: Tensor, samples: Sequence[Sample]) -> list[Sample]:
        """Return the samples that the model finds likelier under `vector` than with none."""
        prompts = [self._answerer.ids(sample.exercise.prompt) for sample in samples]
        answers = [sample.tokens for sample in samples]
        vectors = vector.expand(len(samples), -1, -1)
        steered = self._answerer.log_likelihoods(prompts, vectors, answers)
        plain = self._answerer.log_likelihoods(prompts, torch.zeros_like(vectors), answers)
        return [sample for place, sample in enumerate(samples) if steered[place] > plain[place]]

    def teacher_preference(self, teacher: Teacher, prompts: Sequence[Prompt], texts: Sequence[str]) -> float:
        """Return the nats by which these answers together are likelier to the teacher than to the plain model."""
        exercises = []
        answers = []
        for prompt, tokens in zip(prompts, self._lm.encode(texts), strict=True):
            if tokens and self.has_room(teacher, Exercise(prompt)):
                exercises.append(Exercise(prompt))
                answers.append(tokens[:ANSWER_TOKENS])
        contexts = [self._context_ids(teacher, exercise) for exercise in exercises]
        bare_prompts = [self._answerer.ids(exercise.prompt) for exercise in exercises]
        vectors = teacher.vector.expand(len(answers), -1, -1)
        taught = self._answerer.log_likelihoods(contexts, vectors, answers)
        plain = self._answerer.log_likelihoods(bare_prompts, torch.zeros_like(vectors), answers)
        return sum(taught) - sum(plain)

    def taught_by(self, teacher: Teacher, samples: Sequence[Sample]) -> list[Example]:
        """Return an example for each sample, whose targets are what `teacher` would write at each of its tokens."""
        contexts = [self._context_ids(teacher, sample.exercise) for sample in samples]
        bare_prompts = [self._answerer.ids(sample.exercise.prompt) for sample in samples]
        answers = [sample.tokens + self._end_of_turn if sample.is_finished else sample.tokens for sample in samples]

        def teach(rows: list[int]) -> list[Example]:
            batch_answers = [answers[row] for row in rows]
            batch_prompts = [bare_prompts[row] for row in rows]
            targets = self._targets(teacher, [contexts[row] for row in rows], batch_prompts, batch_answers)
            return [Example(prompt, target) for prompt, target in zip(batch_prompts, targets, strict=True)]

        # The packed path reads the context that a teacher's rows share only once.
        budgeted_prompts = bare_prompts if isinstance(self._answerer.decoder.path, PackedDecoder) else contexts
        budget = 2 * default_batch_tokens(self._lm)
        batcher = Batcher([range(len(samples))], lambda row: len(budgeted_prompts[row]) + len(answers[row]), budget)
        return [example for batch in batcher.map(teach) for example in batch]

    def _targets(
        self, teacher: Teacher, contexts: list[list[int]], bare_prompts: list[list[int]], answers: list[list[int]]
    ) -> list[Distribution]:
        """Return the teacher's top-k distribution at each token of the answers, guided away from the plain model's."""
        decoder = self._answerer.decoder
        layers = self._answerer.layers
        vectors = teacher.vector.expand(len(answers), -1, -1)
        teacher_output = decoder.cross_entropy(contexts, answers, layers, vectors)
        candidates = teacher_output.candidates(TOP_K)
        teacher_log_probs = teacher_output.log_probabilities(candidates).cpu()
        plain_output = decoder.cross_entropy(bare_prompts, answers, layers, torch.zeros_like(vectors))
        plain_log_probs = plain_output.log_probabilities(candidates).cpu()
        candidates = candidates.cpu()

        gains = (teacher_log_probs - plain_log_probs).clamp(-MOST_GUIDED_NATS, MOST_GUIDED_NATS)
        # Most teachers are terser than the plain model, and guidance would make the student terser still.
        is_end = torch.isin(candidates, torch.tensor(end_tokens(self._lm), dtype=torch.long))
        guided = teacher_log_probs + GUIDANCE * gains.masked_fill(is_end, 0)
        probabilities = guided.nan_to_num().softmax(dim=1)

        lengths = [len(answer) for answer in answers]
        return list(map(Distribution, candidates.split(lengths), probabilities.split(lengths)))

    def _context_ids(self, teacher: Teacher, exercise: Exercise) -> list[int]:
        return self._answerer.ids(teacher.context_for(exercise.prompt))
