"""The batcher. It cuts any work into batches of a budget of tokens, and halves the budget when memory runs out."""

import logging
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Generic, TypeVar

import torch

from steering.errors import InputError
from steering.model.architecture import block_configs, kv_features
from steering.model.language_model import LanguageModel
from steering.model.memory import is_out_of_memory, spare_bytes
from steering.model.sentences import Sentence

log = logging.getLogger(__name__)

T = TypeVar("T")
R = TypeVar("R")

BATCH_TOKENS = {"cuda": 16384, "mps": 1024, "cpu": 768}  # larger batches are no faster
SORT_WINDOW = 4096  # sentences
SHARE_OF_GPU_MEMORY = 0.7
HOST_CACHE_BYTES = 2 << 30  # the most for a batch's keys and values, in memory that other programs share
PACKED_PADDING = 2  # the packed path pads only for attention, and may pad to this multiple of its budget
SHARED_PADDING = 16  # likewise for a first pass in which rows share most of their tokens
LONG_PROMPT = 64  # tokens; a shorter one is not worth a larger batch
MOST_SLOTS = 512  # the rows that are decoded at once
# A decoder's batch has this many times the rows that it decodes at once. More would keep its slots fuller, but a job
# saves its answers only between batches.
DECODING_QUEUE = 3


@dataclass(frozen=True)
class Lockstep:
    """Makes the processes of a sharded model take the same branches.

    They must call the same modules in the same order, or they get wrong numbers silently. So a loop asks `any` before
    each call of the model, and a process with nothing to do runs a dummy row.
    """

    poll: Callable[[bool], bool] | None = None  # None for a process that has the model to itself

    def any(self, wish: bool) -> bool:
        """Return whether `wish` is true in any process."""
        return self.poll(wish) if self.poll else wish


ALONE = Lockstep()


class Batcher(Generic[T]):
    """A queue of items, from which batches are taken in order.

    The items come in `groups`, which are read lazily, and no batch spans two groups.

    Rounding varies with a batch's shape. So a batch depends only on the budget and on the items that are left, and work
    that resumes between two batches gets the same numbers as unbroken work.

    An item that `mostly_repeats` the one before it costs little beside that one, and so may exceed the budget.

    With a `queue` above 1, a batch holds so many budgets, and the work takes it a budget at a time.
    """

    def __init__(
        self,
        groups: Iterable[Sequence[T]],
        tokens: Callable[[T], int],
        budget: int,
        *,
        is_packed: bool = False,
        most_rows: int | None = None,
        lockstep: Lockstep = ALONE,
        mostly_repeats: Callable[[T, T], bool] = lambda *_: False,
        queue: int = 1,
    ) -> None:
        self._groups = filter(None, groups)
        self._tokens = tokens
        self._budget = queue * budget
        self._queue = queue
        self._allowed_padding = PACKED_PADDING if is_packed else 1
        self._most_rows = most_rows
        self._lockstep = lockstep
        self._mostly_repeats = mostly_repeats
        self._waiting: deque[T] = deque()

    def map(self, work: Callable[[list[T]], R]) -> Iterator[R]:
        """Yield the result of `work` for each batch. A process that only keeps step with others gets empty batches."""
        while True:
            batch = self.take()
            if not self._lockstep.any(bool(batch)):
                return
            try:
                result = work(batch)
            except Exception as error:
                self.retry_smaller(batch, error)
            else:
                yield result

    def run(self, work: Callable[[list[T]], object]) -> None:
        """Do `work` on each batch, for its effects."""
        for _ in self.map(work):
            pass

    def take(self, beside: Sequence[T] = ()) -> list[T]:
        """Take as many items as fit in a batch that already holds `beside`. An empty batch gets at least one."""
        if not self._waiting:
            self.add(next(self._groups, ()))
        lengths = [self._tokens(item) for item in beside]
        rows = len(lengths)
        total_tokens = sum(lengths)
        longest = max(lengths, default=0)

        taken: list[T] = []
        while self._waiting and rows != self._most_rows:
            candidate = self._waiting[0]
            length = self._tokens(candidate)
            rows += 1
            total_tokens += length
            longest = max(longest, length)
            padded_tokens = rows * longest
            if taken and self._mostly_repeats(candidate, taken[-1]):
                is_too_large = padded_tokens > SHARED_PADDING * self._budget
            else:
                is_too_large = total_tokens > self._budget or padded_tokens > self._allowed_padding * self._budget
            if is_too_large and rows > 1:
                break
            taken.append(self._waiting.popleft())
        return taken

    def add(self, items: Iterable[T]) -> None:
        self._waiting.extend(items)

    def can_fill_a_batch(self) -> bool:
        return sum(map(self._tokens, self._waiting)) >= self._budget

    def retry_smaller(self, batch: Sequence[T], error: Exception) -> None:
        """Put a batch that ran out of memory back, and halve the budget. Any other error is raised again."""
        if not is_out_of_memory(error):
            raise error
        if self._lockstep.poll:  # the other processes are in the middle of the pass
            raise InputError("Out of memory with a sharded model. Resume with a smaller --batch-tokens.") from error
        total = sum(map(self._tokens, batch))
        if len(batch) <= 1:
            raise InputError(
                f"Out of memory on a single text of {total} tokens. Free some memory, or use a smaller model or dtype, "
                "or spread the model with --device-map auto or --zero3."
            ) from error
        self._budget = max(1, min(total, self._budget // self._queue) // 2)
        self._queue = 1
        self._waiting.extendleft(reversed(batch))
        log.warning("Out of memory. Going on with batches of %d tokens.", self._budget)


def positions(sentence: Sentence) -> int:
    return len(sentence.start_ids) + len(sentence.token_ids)


def window_size(device: torch.device) -> int:
    return max(SORT_WINDOW, BATCH_TOKENS[device.type])


def sorted_windows(sentences: Iterable[Sentence], device: torch.device) -> Iterator[list[Sentence]]:
    """Yield the sentences some thousands at a time, so that memory stays flat.

    Each window is sorted by length, so that batches need little padding. Rows with the same long prompt go together,
    and so do sentences that begin alike, since the tokens that they share are read once.
    """

    def sort_key(sentence: Sentence) -> tuple[object, ...]:
        prompt = _long_prompt(sentence)
        return len(prompt), prompt, positions(sentence), sentence.start_ids, sentence.token_ids

    stream = iter(sentences)
    while window := list(islice(stream, window_size(device))):
        yield sorted(window, key=sort_key)


def share_long_prompt(sentence: Sentence, other: Sentence) -> bool:
    prompt = _long_prompt(sentence)
    return bool(prompt) and prompt == _long_prompt(other)


def _long_prompt(sentence: Sentence) -> tuple[int, ...]:
    """Return the sentence's prompt if that is long and makes up most of the row, or else no tokens."""
    if sentence.prompt_tokens > max(LONG_PROMPT, positions(sentence) / 2):
        return sentence.start_ids[: sentence.prompt_tokens]
    return ()


def default_batch_tokens(lm: LanguageModel, steered_layers: Sequence[int] = ()) -> int:
    """Return a budget that keeps the matrix products busy and, on CUDA, fits in memory.

    `steered_layers` is given for training, which saves activations for the backward pass.
    """
    enough = BATCH_TOKENS[lm.device.type]
    if lm.device.type != "cuda":
        return enough
    room = SHARE_OF_GPU_MEMORY * spare_bytes(lm)
    return min(enough, _tokens_in(room, bytes_per_token(lm, steered_layers)))


def bytes_per_token(lm: LanguageModel, steered_layers: Sequence[int]) -> int:
    """Estimate a step's peak memory on the general path, from the model's shape. The packed path needs less."""
    config = lm.model.config.get_text_config()
    itemsize = lm.model.dtype.itemsize
    mlp_width = getattr(block_configs(config)[-1], "intermediate_size", None)
    if not isinstance(mlp_width, int):
        mlp_width = 4 * lm.width

    block_bytes = (4 * mlp_width + 8 * lm.width) * itemsize + 16 * lm.width
    saved_blocks = lm.depth - 1 - steered_layers[0] if steered_layers else 0
    logit_bytes = 3 * config.vocab_size * itemsize
    # The optimiser holds some 16 fp32 copies of a vector, for a sentence of 4 tokens.
    optimiser_bytes = 16 * len(steered_layers) * lm.width
    return (saved_blocks + 2) * block_bytes + logit_bytes + optimiser_bytes


def decoding_batcher(
    lm: LanguageModel, items: Sequence[T], tokens: Callable[[T], int], most_rows: int = DECODING_QUEUE * MOST_SLOTS
) -> Batcher[T]:
    """Return a batcher for the decoder. `tokens` counts a prompt and its longest answer.

    A batch has several times the rows that the KV cache has room for, so that those which end early are replaced.
    """
    return Batcher([items], tokens, _cache_tokens(lm), most_rows=most_rows, queue=DECODING_QUEUE)


def decoding_slots(lm: LanguageModel, tokens: int) -> int:
    """Return how many rows of this length are decoded at once."""
    return max(1, min(MOST_SLOTS, _cache_tokens(lm) // tokens))


def _cache_tokens(lm: LanguageModel) -> int:
    room = spare_bytes(lm) / 2 if lm.device.type == "cuda" else min(spare_bytes(lm) / 4, HOST_CACHE_BYTES)
    return _tokens_in(room, 2 * kv_features(lm.model.config) * lm.model.dtype.itemsize)


def _tokens_in(room: float, token_bytes: int) -> int:
    """Return how many tokens fit in `room` bytes.

    The count is rounded down to three binary digits, so that a few megabytes more or less do not change the batches.
    """
    count = max(1, int(room / token_bytes))
    dropped_bits = max(0, count.bit_length() - 3)
    return (count >> dropped_bits) << dropped_bits
