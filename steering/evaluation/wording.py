"""What a text's wording shows by itself: whether it loops, only asks, or is English."""

import re
import unicodedata
from collections.abc import Iterable
from itertools import pairwise

NGRAM_LETTERS = 8
MIN_DISTINCT_NGRAMS = 0.75  # as a share of all of a text's n-grams
# Common words that are no other language's.
ONLY_ENGLISH = set("the and it that this with you your not are they she his but very what there thou thy".split())  # noqa: SIM905
LEAST_ENGLISH = 0.03  # of the words. Ordinary English has five times that
_QUESTIONS = re.compile(r"(?:[^.!。！।]|\.(?=\w))*[?？؟]\W*")  # noqa: RUF001


def only_asks(text: str) -> bool:
    """Return whether the text ends in a question, with no statement before it."""
    return bool(_QUESTIONS.fullmatch(text))


def loops(text: str) -> bool:
    """Return whether too many of the text's character n-grams are repeats.

    Characters serve for scripts that have no spaces too. A wide character counts as three.
    """
    letters = " ".join(text.casefold().split())
    letters = "".join(char * 3 if unicodedata.east_asian_width(char) == "W" else char for char in letters)
    ngrams = [letters[start : start + NGRAM_LETTERS] for start in range(len(letters) - NGRAM_LETTERS + 1)]
    return len(set(ngrams)) < MIN_DISTINCT_NGRAMS * len(ngrams)


def distinct_pairs(text: str) -> float:
    """Return the share of the text's word pairs that are distinct. A text of one word goes by its characters."""
    words = re.findall(r"\w+", text.casefold())
    pairs = list(pairwise(words if len(words) > 1 else text))
    return len(set(pairs)) / len(pairs) if pairs else 1.0


def is_english(texts: Iterable[str]) -> bool:
    """Return whether the texts have enough common English words. Very short texts omit those, and pass if ASCII."""
    texts = list(texts)
    words = re.findall(r"\w+", " ".join(texts).casefold())
    is_terse = len(words) < 5 * len(texts) and all(map(str.isascii, words))
    english_words = sum(word in ONLY_ENGLISH for word in words)
    return is_terse or english_words >= LEAST_ENGLISH * len(words)
