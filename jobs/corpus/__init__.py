"""Labelled text in, clean rows out. Every reader fills a `Source`, and `combine` makes one `Corpus` of them."""

from jobs.corpus.corpus import Corpus, Row
from jobs.corpus.flags import add_corpus_flags, add_selection_flags, corpus_from, reading_flags_given
from jobs.corpus.selection import select
from jobs.wording import printable

__all__ = [
    "Corpus",
    "Row",
    "add_corpus_flags",
    "add_selection_flags",
    "corpus_from",
    "printable",
    "reading_flags_given",
    "select",
]
