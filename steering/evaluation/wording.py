"""What a text's wording shows by itself: whether it loops, only asks, or is English."""

import re
import unicodedata
from collections.abc import Iterable
from itertools import pairwise

STRETCH = 8  # letters
FEWEST_NEW = 0.75
# Common words that are no other language's.
ONLY_ENGLISH = set("the and it that this with you your not are they she his but very what there thou thy".split())  # noqa: SIM905
LEAST_ENGLISH = 0.03  # of the words. Ordinary English has five times that
_QUESTIONS = re.compile(r"(?:[^.!。！।]|\.(?=\w))*[?？؟]\W*")  # noqa: RUF001


def only_asks(text: str) -> bool:
    """Whether it ends in a question, with no statement before it."""
    return bool(_QUESTIONS.fullmatch(text))


def loops(text: str) -> bool:
    """Whether too many of its stretches have come before. It needs no spaces, and a wide character counts as three."""
    letters = " ".join(text.casefold().split())
    letters = "".join(char * 3 if unicodedata.east_asian_width(char) == "W" else char for char in letters)
    stretches = [letters[at : at + STRETCH] for at in range(len(letters) - STRETCH + 1)]
    return len(set(stretches)) < FEWEST_NEW * len(stretches)


def distinct_pairs(text: str) -> float:
    """The share of its word pairs that repeat no earlier one. A text with no two words goes by its characters."""
    words = re.findall(r"\w+", text.casefold())
    pairs = list(pairwise(words if len(words) > 1 else text))
    return len(set(pairs)) / len(pairs) if pairs else 1.0


def is_english(texts: Iterable[str]) -> bool:
    """Very short texts leave out the common words, so a few words that are all ASCII pass."""
    texts = list(texts)
    words = re.findall(r"\w+", " ".join(texts).casefold())
    is_terse = len(words) < 5 * len(texts) and all(map(str.isascii, words))
    return is_terse or sum(word in ONLY_ENGLISH for word in words) >= LEAST_ENGLISH * len(words)
