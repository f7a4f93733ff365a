"""How a corpus is typeset. Two classes that differ in it give a vector that steers the typesetting and little else."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple, Self

# A punctuation mark that ends a word, unlike the one in "3.5" or in an address.
_MARK = re.compile(r"(?<=[^\s,.!?;:])(?P<space> ?)(?P<mark>[,.!?;:])(?=[\s,.!?;:\"')]|$)")


class Typography(NamedTuple):
    spaced_marks: frozenset[str]  # the punctuation marks that mostly follow a space, as in tokenised text
    is_lower_case: bool

    @classmethod
    def of(cls, texts: Sequence[str]) -> Self:
        votes = Counter[str]()
        for text in texts:
            for space, mark in _MARK.findall(text):
                votes[mark] += 1 if space else -1
        spaced_marks = frozenset(mark for mark, balance in votes.items() if balance > 0)
        lower_case_texts = sum(text.islower() for text in texts)
        return cls(spaced_marks, is_lower_case=2 * lower_case_texts > len(texts))

    def applied_to(self, text: str) -> str:
        def respaced(match: re.Match[str]) -> str:
            mark = match["mark"]
            return f" {mark}" if mark in self.spaced_marks else mark

        text = _MARK.sub(respaced, text)
        return text.lower() if self.is_lower_case else text
