"""How a corpus is typeset. Two classes that differ in it give a vector that steers the typesetting and little else."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple, Self

# A mark that ends a word, and so is no part of "3.5" or of an address.
_MARK = re.compile(r"(?<=[^\s,.!?;:])(?P<space> ?)(?P<mark>[,.!?;:])(?=[\s,.!?;:\"')]|$)")


class Typography(NamedTuple):
    spaced_marks: frozenset[str]  # those that mostly follow a space, as in tokenised text
    is_lower_case: bool

    @classmethod
    def of(cls, texts: Sequence[str]) -> Self:
        votes = Counter[str]()
        for text in texts:
            for space, mark in _MARK.findall(text):
                votes[mark] += 1 if space else -1
        return cls(frozenset(+votes), 2 * sum(text.islower() for text in texts) > len(texts))

    def applied_to(self, text: str) -> str:
        text = _MARK.sub(lambda found: " " * (found["mark"] in self.spaced_marks) + found["mark"], text)
        return text.lower() if self.is_lower_case else text
