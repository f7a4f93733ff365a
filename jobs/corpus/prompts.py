"""A user's prompts, a line each or a column of a table, and a user's table of questions of fact."""

import csv
import re
import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from itertools import product
from pathlib import Path

from jobs.corpus.options import NO_COLUMN, Options
from jobs.corpus.readers.columns import UnclearColumns
from jobs.corpus.reading import read_file
from jobs.corpus.source import Source
from steering.errors import InputError
from steering.text_files import read_text

HEADERS = ("prompt", "prompts", "question", "questions", "instruction", "instructions", "text")  # by preference
DELIMITED = (".csv", ".tsv")
STRUCTURED = (".xlsx", ".parquet", ".json", ".jsonl")

QUESTION_HEADERS = ("question", "questions", "prompt")
ANSWER_HEADERS = ("answer", "answers", "best answer", "correct answer", "right answer")
FAULTS = {"no text": "no question", "no label": "no answer", "several labels": "a list of answers"}
FACTS_CURE = (
    "--facts takes a table with the columns `question` and `answer`, and a bar between answers that are all right."
)


def prompts_by_name(paths: Sequence[Path]) -> list[tuple[str, list[str]]]:
    """Each file's name with its prompts. A folder stands for its text files, or without any for its tables."""
    found = []
    for path in paths:
        inside = (sorted(path.glob(f"[!.]*{suffix}")) for suffix in (".txt", *DELIMITED))
        found += [(file.stem, read_prompts(file)) for file in next(filter(None, inside), [path])]
    return found


def read_prompts(file: Path) -> list[str]:
    cure = "--prompts takes a file with a prompt a line, or a table with a column `prompt`."
    if not file.exists() or file.is_dir():
        raise InputError(f"Cannot read prompts from {file}. {cure}")
    if not (prompts := [unicodedata.normalize("NFC", own.strip()) for own in _prompts(file) if own.strip()]):
        raise InputError(f"{file} holds no prompt. {cure}")
    return prompts


def _prompts(file: Path) -> list[str]:
    suffix = file.suffix.lower()
    text = "" if suffix in STRUCTURED else read_text(file).strip()
    first, _, rest = text.partition("\n")
    if _is_header(first):
        return _cells(rest)
    if suffix not in DELIMITED + STRUCTURED and not any(map(_is_header, first.split("\t"))):
        return text.split("\n")
    for header in HEADERS:
        with suppress(UnclearColumns):
            sources = read_file(file, Options(header, prompt_column=NO_COLUMN), label="prompt", is_table=True)
            return [record.text for source in sources for record in source.entries]
    rows = [line for line in text.split("\n")[:50] if line]
    if len(rows) != 1 and any(all(len(row) > 1 for row in csv.reader(rows, delimiter=mark)) for mark in ",;\t"):
        raise InputError(f"{file} has no column of prompts. Give that column the header `prompt`.")
    return _cells(text)


def _is_header(cell: str) -> bool:
    return cell.strip(' "').casefold() in HEADERS


def _cells(text: str) -> list[str]:
    """Of a table with one column: quotes around a whole cell come off, and any comma is text."""
    cells = re.findall(r'^"((?:[^"]|"")*+)"[ \t]*$|^(.+)$', text, re.MULTILINE)
    return [bare or quoted.replace('""', '"') for quoted, bare in cells]


def read_facts(file: Path) -> list[tuple[str, str]]:
    """A table of two columns needs no header, and then has the question first."""
    if not file.exists() or file.is_dir():
        raise InputError(f"Cannot read facts from {file}. {FACTS_CURE}")
    facts = []
    for source in _tables(file):
        for reason in (reason for reason in source.examples if "header" not in reason):
            raise InputError(f"A row has {FAULTS.get(reason, reason)}: {source.examples[reason]}. {FACTS_CURE}")
        for place, question, answers, *_ in source.entries:
            if not answers.replace("|", "").strip():
                raise InputError(f"A row has no answer: {source.at(place)}. {FACTS_CURE}")
            facts.append((unicodedata.normalize("NFC", question), answers))
    if not facts:
        raise InputError(f"{file} holds no question with an answer. {FACTS_CURE}")
    return facts


def _tables(file: Path) -> list[Source]:
    for question, answer in product(QUESTION_HEADERS, ANSWER_HEADERS):
        if sources := _columns(file, question, answer):
            return sources
    # Only a bare table is read by position. Any other could have its questions and answers anywhere.
    has_third_column = any(source.entries for source in _columns(file, "3"))
    has_header = any(_columns(file, name) for name in (*QUESTION_HEADERS, *ANSWER_HEADERS))
    if has_third_column or has_header:
        raise InputError(f"{file} has no header that names both the questions and the answers. {FACTS_CURE}")
    return _columns(file, "1", "2")


def _columns(file: Path, text_column: str, label_column: str | None = None) -> list[Source]:
    """Return nothing if the table lacks such columns."""
    options = Options(text_column, label_column, NO_COLUMN)
    try:
        return read_file(file, options, None if label_column else "fact", is_table=True)
    except UnclearColumns:
        return []
