"""Reads a user's files of prompts and of factual questions, with the same readers as DATA."""

import logging
import unicodedata
from collections.abc import Sequence
from functools import cache
from itertools import product
from pathlib import Path

from jobs.corpus.chats import messages_of, normalised
from jobs.corpus.options import NO_COLUMN, Options, PromptOptions
from jobs.corpus.readers.columns import UnclearColumns
from jobs.corpus.reading import read_file
from jobs.corpus.source import Source
from steering.errors import InputError

log = logging.getLogger(__name__)

Prompt = str | list[dict[str, str]]

FOLDER_SUFFIXES = (".txt", ".csv", ".tsv", ".jsonl", ".json")  # in order of preference
PROMPTS_HINT = (
    "--prompts takes a file with a prompt a line, or a table whose column of prompts has the header `prompt`."
)

QUESTION_HEADERS = ("question", "questions", "prompt")
ANSWER_HEADERS = ("answer", "answers", "best answer", "correct answer", "right answer")
FACT_SKIP_REASONS = {"no text": "no question", "no label": "no answer", "several labels": "a list of answers"}
FACTS_HINT = (
    "--facts takes a table with the columns `question` and `answer`, and a bar between answers that are all right."
)


def prompts_by_name(paths: Sequence[Path]) -> list[tuple[str, list[Prompt]]]:
    """Return each file's name with its prompts. A folder stands for its text files, or without any for its tables."""
    named_prompts = []
    for path in paths:
        for file in _prompt_files(path):
            named_prompts.append((file.stem, read_prompts(file)))
    return named_prompts


def _prompt_files(path: Path) -> list[Path]:
    for suffix in FOLDER_SUFFIXES:
        files = sorted(path.glob(f"[!.]*{suffix}"))
        if files:
            return files
    return [path]


def read_prompts(file: Path) -> list[Prompt]:
    return [prompt for _, prompt in prompts_with_places(file)]


def prompts_with_places(file: Path) -> list[tuple[str, Prompt]]:
    """Return each prompt with its place in the file. A chat ends with the user's last turn."""
    if not file.exists() or file.is_dir():
        raise InputError(f"Cannot read prompts from {file}. {PROMPTS_HINT}")
    try:
        sources = read_file(file, PromptOptions(), label="prompt")
    except UnclearColumns:
        raise InputError(f"{file} has no column of prompts, or has several. {PROMPTS_HINT}") from None
    prompts = []
    for source in sources:
        _warn_of_guessed_encoding(source)
        for reason, example in source.examples.items():
            if reason != "no text" and "header" not in reason:
                raise InputError(f"A prompt cannot be read ({reason}): {example}. Mend it, or take it out.")
        prompts += [(source.at(entry.place), messages_of(normalised(entry.text))) for entry in source.entries]
    if not prompts:
        raise InputError(f"{file} holds no prompt. {PROMPTS_HINT}")
    return prompts


def read_facts(file: Path) -> list[tuple[str, str]]:
    """Return each question with its answers. A table of two columns needs no header if the question comes first."""
    if not file.exists() or file.is_dir():
        raise InputError(f"Cannot read facts from {file}. {FACTS_HINT}")
    facts = []
    for source in _read_fact_tables(file):
        _warn_of_guessed_encoding(source)
        for reason, example in source.examples.items():
            if "header" not in reason:
                raise InputError(f"A row has {FACT_SKIP_REASONS.get(reason, reason)}: {example}. {FACTS_HINT}")
        for place, question, answers, *_ in source.entries:
            if not answers.replace("|", "").strip():
                raise InputError(f"A row has no answer: {source.at(place)}. {FACTS_HINT}")
            facts.append((unicodedata.normalize("NFC", question), answers))
    if not facts:
        raise InputError(f"{file} holds no question with an answer. {FACTS_HINT}")
    return facts


def _warn_of_guessed_encoding(source: Source) -> None:
    for notice in source.notices:
        if "--encoding" in notice:
            _warn_once(notice.replace("give --encoding", "save the file as UTF-8"))


@cache
def _warn_once(notice: str) -> None:
    """Log a notice only once, since a command reads these files again for each of its checks."""
    log.warning("%s", notice)


def _read_fact_tables(file: Path) -> list[Source]:
    for question, answer in product(QUESTION_HEADERS, ANSWER_HEADERS):
        sources = _read_columns(file, question, answer)
        if sources:
            return sources
    # Only a bare table is read by position. Any other could have its questions and answers anywhere.
    has_third_column = any(source.entries for source in _read_columns(file, "3"))
    has_header = any(_read_columns(file, name) for name in (*QUESTION_HEADERS, *ANSWER_HEADERS))
    if has_third_column or has_header:
        raise InputError(f"{file} has no header that names both the questions and the answers. {FACTS_HINT}")
    return _read_columns(file, "1", "2")


def _read_columns(file: Path, text_column: str, label_column: str | None = None) -> list[Source]:
    """Read these columns of a table, or return an empty list if it lacks them."""
    options = Options(text_column, label_column, NO_COLUMN)
    label = None if label_column else "fact"
    try:
        return read_file(file, options, label, is_table=True)
    except UnclearColumns:
        return []
