"""A user's questions of fact: a table with a question and its answer in each row."""

import unicodedata
from contextlib import suppress
from itertools import product
from pathlib import Path

from jobs.corpus.options import NO_COLUMN, Options
from jobs.corpus.readers.columns import UnclearColumns
from jobs.corpus.reading import read_file
from jobs.corpus.source import Source
from steering.errors import InputError

HEADERS = [*product(("question", "questions", "prompt"), ("answer", "answers")), ("1", "2")]
FAULTS = {"no text": "no question", "no label": "no answer", "several labels": "a list of answers"}
CURE = "--facts takes a table with the columns `question` and `answer`, and a bar between answers that are all right."


def read_facts(file: Path) -> list[tuple[str, str]]:
    """A table with no header has the question first."""
    if not file.exists() or file.is_dir():
        raise InputError(f"Cannot read facts from {file}. {CURE}")
    facts = []
    for source in _tables(file):
        for reason in (reason for reason in source.examples if "header" not in reason):
            raise InputError(f"A row has {FAULTS.get(reason, reason)}: {source.examples[reason]}. {CURE}")
        for place, question, answers, *_ in source.records:
            if not answers.replace("|", "").strip():
                raise InputError(f"A row has no answer: {source.at(place)}. {CURE}")
            facts.append((unicodedata.normalize("NFC", question), answers))
    if not facts:
        raise InputError(f"{file} holds no question with an answer. {CURE}")
    return facts


def _tables(file: Path) -> list[Source]:
    for question, answer in HEADERS:
        with suppress(UnclearColumns):
            return read_file(file, Options(question, answer, NO_COLUMN), None, is_table=True)
    return []
