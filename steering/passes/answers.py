"""What the decoders share: the answers of a batch while they are written, and how their tokens are chosen."""

from collections.abc import Callable, Collection, Sequence

import torch
from torch import Tensor

from steering.noise import seeded_generator

ShouldStop = Callable[[int, list[int]], bool]  # (row, its tokens so far) -> whether it may stop early
OnEnd = Callable[[int, list[int]], object]  # is given a row and its tokens, as soon as it has ended
States = Sequence[list[Tensor]] | None  # for each row, the pieces of its `Answers.states`
Choose = Callable[[Sequence[int], Sequence[int], Tensor], Tensor]  # (rows, their lengths, logits) -> their next tokens


def gumbel_noise(shape: Sequence[int], seed: str) -> Tensor:
    return -torch.empty(*shape).exponential_(generator=seeded_generator(seed)).log()


def sampling(noise: Tensor) -> Choose:
    """Return a function that does top-k sampling by the Gumbel-max trick.

    `noise` is `gumbel_noise` of shape [row, position, k], times the temperature. It is all drawn beforehand, so no
    row's tokens depend on another row.
    """

    def choose(rows: Sequence[int], lengths: Sequence[int], logits: Tensor) -> Tensor:
        top_logits, top_tokens = logits.topk(noise.shape[-1])
        noisy_logits = top_logits.float() + noise[list(rows), list(lengths)].to(top_logits.device)
        winners = noisy_logits.argmax(dim=1, keepdim=True)
        return top_tokens.gather(1, winners)[:, 0]

    return choose


def _greedy(rows: Sequence[int], lengths: Sequence[int], logits: Tensor) -> Tensor:
    return logits.argmax(dim=-1)


class Answers:
    """The tokens that each row of a batch has written so far, and which rows have ended."""

    def __init__(
        self,
        rows: int,
        end_tokens: Collection[int],
        max_new_tokens: int,
        should_stop: ShouldStop | None = None,
        *,
        choose: Choose | None = None,
        keep_logits: bool = False,
        keep_states: bool = False,
        rows_at_a_time: int | None = None,
        on_end: OnEnd = lambda *_: None,
    ) -> None:
        self.rows_at_a_time = min(rows, rows_at_a_time or rows)  # fewer are decoded at once if memory is short
        self._on_end = on_end
        self.on_tokens: Callable[[int], object] = lambda _: None  # is told how many tokens each step has written
        self.max_new_tokens = max_new_tokens
        self._end_tokens = end_tokens
        self._keep_logits = keep_logits
        self._should_stop = should_stop or (lambda *_: False)
        self.choose = choose or _greedy
        self.tokens: list[list[int]] = [[] for _ in range(rows)]
        self.logits: list[list[Tensor]] = [[] for _ in range(rows)]  # with `keep_logits`
        self.keep_states = keep_states  # only the packed path keeps any
        self.states: list[list[Tensor]] = [[] for _ in range(rows)]
        self.ended: set[int] = set()

    def extend(self, rows: Sequence[int], logits: Tensor) -> None:
        """Give each of these rows its next token. `logits` is [row, vocabulary]."""
        lengths = [len(self.tokens[row]) for row in rows]
        chosen = self.choose(rows, lengths, logits)
        self.on_tokens(len(rows))
        for place, (row, token) in enumerate(zip(rows, chosen.tolist(), strict=True)):
            if self._keep_logits:
                self.logits[row].append(logits[place].clone())
            tokens = self.tokens[row]
            if token not in self._end_tokens:
                tokens.append(token)
            is_over = token in self._end_tokens or len(tokens) >= self.max_new_tokens
            if is_over or self._should_stop(row, tokens):
                self.ended.add(row)
                self._on_end(row, tokens)

    def add_states(self, row: int, pieces: Sequence[Tensor]) -> None:
        """Store the prefix states, each [position, hidden], of the tokens that this row has just read."""
        if self.keep_states:
            self.states[row] += pieces
