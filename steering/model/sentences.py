"""Labelled sentences on their way into a model."""

import logging
import reprlib
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from steering.model.language_model import LanguageModel

log = logging.getLogger(__name__)


class Sentence(NamedTuple):
    id: str
    text: str
    label: str
    token_ids: list[int]


def tokenised(lm: LanguageModel, rows: Iterable[tuple[str, str, str]], start_ids: Sequence[int]) -> Iterator[Sentence]:
    """Turn (id, text, label) into sentences. An empty or over-long one is skipped with a warning, never cut."""
    stream, most = iter(rows), lm.max_sentence_tokens(start_ids)
    while chunk := list(islice(stream, 1024)):
        for (key, text, label), token_ids in zip(chunk, lm.encode([text for _, text, _ in chunk]), strict=True):
            if 0 < len(token_ids) <= most:
                yield Sentence(key, text, label, token_ids)
            else:
                log.warning("Skipped %s: it has %d tokens, not 1 to %d.", reprlib.repr(text), len(token_ids), most)


def numbered(pairs: Iterable[tuple[str, str]]) -> Iterator[tuple[str, str, str]]:
    """Give each (text, label) its place in the input as an id."""
    for place, (text, label) in enumerate(pairs):
        yield str(place), text, label.item() if hasattr(label, "item") else label  # tensors hash by identity
