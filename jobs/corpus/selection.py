"""The sample order, which depends on nothing but the rows' ids and the seed."""

from collections import defaultdict
from collections.abc import Iterable
from hashlib import sha256
from itertools import chain, zip_longest

from jobs.corpus.corpus import Row


def select(rows: Iterable[Row], *, seed: int, limit: int | None, max_chars: int | None) -> list[Row]:
    """Of the rows that are shorter than `max_chars`, the first `limit` in sample order. A larger limit only appends."""
    short = (row for row in rows if max_chars is None or len(row.text) < max_chars)
    ranked = sorted(short, key=lambda row: sha256(f"{seed}\t{row.id}".encode()).digest())
    return [ranked[place] for place in in_turns(row.label for row in ranked)[:limit]]


def in_turns(labels: Iterable[str]) -> list[int]:
    """The rows' places, ordered so that the classes take turns. Each class keeps its own order."""
    classes: dict[str, list[int]] = defaultdict(list)
    for place, label in enumerate(labels):
        classes[label.casefold()].append(place)
    turns = zip_longest(*(classes[label] for label in sorted(classes)))
    return [place for place in chain.from_iterable(turns) if place is not None]
