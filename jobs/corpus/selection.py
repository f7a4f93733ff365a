"""The sample order, which depends on nothing but the rows' ids and the seed."""

from collections import defaultdict
from collections.abc import Iterable
from hashlib import sha256
from itertools import chain, zip_longest

from jobs.corpus.corpus import Row


def select(rows: Iterable[Row], *, seed: int, limit: int | None, max_chars: int | None) -> list[Row]:
    """Of the rows that are shorter than `max_chars`, the first `limit` in sample order. A larger limit only appends."""

    def rank(row: Row) -> bytes:
        """So that a sample has the classes' answers to the same prompts, and each row with its rewording."""
        keys = (row.prompt, row.original, row.id)
        return b"".join(sha256(f"{seed}\t{key}".encode()).digest() for key in keys if key)

    ranked = sorted(short_enough(rows, max_chars), key=rank)
    return [ranked[place] for place in in_turns(row.label for row in ranked)[:limit]]


def short_enough(rows: Iterable[Row], max_chars: int | None) -> list[Row]:
    """`max_chars` does not apply to what the model wrote."""
    return [row for row in rows if not max_chars or len(row.text) < max_chars or row.model_written]


def in_turns(labels: Iterable[str]) -> list[int]:
    """The rows' places, ordered so that the classes take turns. Each class keeps its own order."""
    classes: dict[str, list[int]] = defaultdict(list)
    for place, label in enumerate(labels):
        classes[label.casefold()].append(place)
    turns = zip_longest(*(classes[label] for label in sorted(classes)))
    return [place for place in chain.from_iterable(turns) if place is not None]
