"""Taking items from several lists in turn, so that any first part of the result is balanced among them."""

from collections.abc import Iterable
from itertools import chain, zip_longest
from typing import TypeVar

T = TypeVar("T")


def interleaved(groups: Iterable[Iterable[T]]) -> list[T]:
    """Return the first item of each group, then the second of each, and so on. No item may be None."""
    rounds = zip_longest(*groups)  # padded with None where a group has run out
    return [item for item in chain.from_iterable(rounds) if item is not None]
