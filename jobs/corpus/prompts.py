"""A user's prompts and questions of fact. Their files go through the readers of DATA."""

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

IN_A_FOLDER = (".txt", ".csv", ".tsv", ".jsonl", ".json")  # by preference
PROMPTS_CURE = (
    "--prompts takes a file with a prompt a line, or a table whose column of prompts has the header `prompt`."
)

QUESTION_HEADERS = ("question", "questions", "prompt")
ANSWER_HEADERS = ("answer", "answers", "best answer", "correct answer", "right answer")
FAULTS = {"no text": "no question", "no label": "no answer", "several labels": "a list of answers"}
FACTS_CURE = (
    "--facts takes a table with the columns `question` and `answer`, and a bar between answers that are all right."
)


def prompts_by_name(paths: Sequence[Path]) -> list[tuple[str, list[Prompt]]]:
    """Return each file's name with its prompts. A folder stands for its text files, or without any for its tables."""
    found = []
    for path in paths:
        inside = (sorted(path.glob(f"[!.]*{suffix}")) for suffix in IN_A_FOLDER)
        found += [(file.stem, read_prompts(file)) for file in next(filter(None, inside), [path])]
    return found


def read_prompts(file: Path) -> list[Prompt]:
    return [prompt for _, prompt in placed_prompts(file)]


def placed_prompts(file: Path) -> list[tuple[str, Prompt]]:
    """Return each prompt with its place in the file. A chat ends with the user's last turn."""
    if not file.exists() or file.is_dir():
        raise InputError(f"Cannot read prompts from {file}. {PROMPTS_CURE}")
    try:
        sources = read_file(file, PromptOptions(), label="prompt")
    except UnclearColumns:
        raise InputError(f"{file} has no column of prompts, or has several. {PROMPTS_CURE}") from None
    prompts = []
    for source in sources:
        _warn_of_guesses(source)
        for reason, example in source.examples.items():
            if reason != "no text" and "header" not in reason:
                raise InputError(f"A prompt cannot be read ({reason}): {example}. Mend it, or take it out.")
        prompts += [(source.at(entry.place), messages_of(normalised(entry.text))) for entry in source.entries]
    if not prompts:
        raise InputError(f"{file} holds no prompt. {PROMPTS_CURE}")
    return prompts


def read_facts(file: Path) -> list[tuple[str, str]]:
    """A table of two columns needs no header, and then has the question first."""
    if not file.exists() or file.is_dir():
        raise InputError(f"Cannot read facts from {file}. {FACTS_CURE}")
    facts = []
    for source in _tables(file):
        _warn_of_guesses(source)
        for reason in (reason for reason in source.examples if "header" not in reason):
            raise InputError(f"A row has {FAULTS.get(reason, reason)}: {source.examples[reason]}. {FACTS_CURE}")
        for place, question, answers, *_ in source.entries:
            if not answers.replace("|", "").strip():
                raise InputError(f"A row has no answer: {source.at(place)}. {FACTS_CURE}")
            facts.append((unicodedata.normalize("NFC", question), answers))
    if not facts:
        raise InputError(f"{file} holds no question with an answer. {FACTS_CURE}")
    return facts


def _warn_of_guesses(source: Source) -> None:
    for notice in source.notices:
        if "--encoding" in notice:
            _warn_once(notice.replace("give --encoding", "save the file as UTF-8"))


@cache
def _warn_once(notice: str) -> None:
    """A command reads these files again for each of its checks."""
    log.warning("%s", notice)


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
