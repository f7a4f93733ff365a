"""Batches sized by tokens: little padding, and a way on when one does not fit."""

import logging
from collections import deque
from collections.abc import Iterable, Sequence
from itertools import islice

from steering.errors import InputError
from steering.model.sentences import Sentence

log = logging.getLogger(__name__)

SORT_WINDOW = 4096


class Queue:
    """Sentences that wait for a batch. Each window of them goes shortest first: flat memory, little padding."""

    def __init__(self, sentences: Iterable[Sentence], extra_positions: int) -> None:
        self._stream = iter(sentences)
        self._extra_positions = extra_positions
        self._window: deque[Sentence] = deque()

    def take(self, budget: int, beside: Sequence[Sentence] = ()) -> list[Sentence]:
        """As many as fit in `budget` padded tokens, `beside` those already in the batch. An empty batch gets one."""
        taken: list[Sentence] = []
        longest = max((len(sentence.token_ids) for sentence in beside), default=0)
        while self._has_next():
            longest = max(longest, len(self._window[0].token_ids))
            rows = len(beside) + len(taken) + 1
            if rows > 1 and rows * (longest + self._extra_positions) > budget:
                break
            taken.append(self._window.popleft())
        return taken

    def put_back(self, sentences: Sequence[Sentence]) -> None:
        self._window.extendleft(reversed(sentences))

    def _has_next(self) -> bool:
        if not self._window:
            self._window.extend(sorted(islice(self._stream, SORT_WINDOW), key=lambda s: len(s.token_ids)))
        return bool(self._window)


def halve_budget(rows: int, positions: int) -> int:
    """The token budget to go on with, after a batch of this shape ran out of memory."""
    if rows <= 1:
        raise InputError(
            f"Out of memory on a single sentence of {positions} tokens. Free some memory, or use a smaller model or "
            "dtype, or spread the model with --device-map auto or --zero3."
        )
    budget = rows * positions // 2
    log.warning("Out of memory. Going on with batches of %d tokens.", budget)
    return budget
