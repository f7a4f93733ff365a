"""Batches sized by tokens: as large as memory allows, with little padding, and smaller if one does not fit."""

import logging
from collections import deque
from collections.abc import Iterable, Sequence
from itertools import islice

from steering.errors import InputError
from steering.model.language_model import LanguageModel
from steering.model.memory import free_bytes
from steering.model.sentences import Sentence

log = logging.getLogger(__name__)

SORT_WINDOW = 4096  # sentences; a large batch gets one for each of its tokens
# Larger batches are no faster. On CUDA this is a ceiling.
BATCH_TOKENS = {"cuda": 16384, "mps": 1024, "cpu": 768}
SHARE_OF_FREE_MEMORY = 0.7
PACKED_PADDING = 2  # the packed path pads only for attention, and may pad to this multiple of its budget


class Queue:
    """Sentences that wait for a batch. Each window of them goes shortest first: flat memory, little padding."""

    def __init__(self, sentences: Iterable[Sentence], extra_positions: int, is_packed: bool) -> None:
        self._stream = iter(sentences)
        self._extra_positions, self._is_packed = extra_positions, is_packed
        self._window: deque[Sentence] = deque()

    def take(self, budget: int, beside: Sequence[Sentence] = ()) -> list[Sentence]:
        """As many as fit in `budget` tokens, `beside` those already in the batch. An empty batch gets one."""
        taken: list[Sentence] = []
        lengths = [self.positions(sentence) for sentence in beside]
        rows, total, longest = len(lengths), sum(lengths), max(lengths, default=0)
        most_padded = PACKED_PADDING * budget if self._is_packed else budget
        while self._has_next(budget):
            length = self.positions(self._window[0])
            rows, total, longest = rows + 1, total + length, max(longest, length)
            if rows > 1 and (total > budget or rows * longest > most_padded):
                break
            taken.append(self._window.popleft())
        return taken

    def put_back(self, sentences: Sequence[Sentence]) -> None:
        self._window.extendleft(reversed(sentences))

    def positions(self, sentence: Sentence) -> int:
        return len(sentence.start_ids) + len(sentence.token_ids) + self._extra_positions

    def _has_next(self, budget: int) -> bool:
        if not self._window:
            window = list(islice(self._stream, max(SORT_WINDOW, budget)))
            if self._is_packed:  # like beginnings go together, and share their first pass
                window.sort(key=lambda sentence: (sentence.start_ids, sentence.token_ids))
            self._window.extend(sorted(window, key=self.positions))
        return bool(self._window)


def default_batch_tokens(lm: LanguageModel, steered_layers: Sequence[int] = ()) -> int:
    """Enough to keep the products busy, and on CUDA no more than fits. `steered_layers` is for training."""
    most = BATCH_TOKENS[lm.device.type]
    if lm.device.type != "cuda":
        return most
    return max(1, min(most, int(SHARE_OF_FREE_MEMORY * free_bytes(lm.device) / bytes_per_token(lm, steered_layers))))


def bytes_per_token(lm: LanguageModel, steered_layers: Sequence[int]) -> int:
    """A step's peak on the general path, from the model's shape. The packed path needs less."""
    config, size = lm.model.config.get_text_config(), lm.model.dtype.itemsize
    inner = getattr(config, "intermediate_size", None)
    block = (4 * (inner if isinstance(inner, int) else 4 * lm.width) + 8 * lm.width) * size + 16 * lm.width
    saved_blocks = lm.depth - 1 - steered_layers[0] if steered_layers else 0
    optimiser = 16 * len(steered_layers) * lm.width  # some 16 fp32 copies of a vector, for a sentence of 4 tokens
    return (saved_blocks + 2) * block + 3 * config.vocab_size * size + optimiser


def halve_budget(lengths: Sequence[int]) -> int:
    """The token budget to go on with, after a batch with rows of these lengths ran out of memory."""
    if len(lengths) <= 1:
        raise InputError(
            f"Out of memory on a single sentence of {sum(lengths)} tokens. Free some memory, or use a smaller model or "
            "dtype, or spread the model with --device-map auto or --zero3."
        )
    budget = sum(lengths) // 2
    log.warning("Out of memory. Going on with batches of %d tokens.", budget)
    return budget
