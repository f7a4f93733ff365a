"""Text files whose name or place gives the label."""

import csv
import re
from pathlib import Path

from jobs.corpus.combining import sentences_of
from jobs.corpus.files import TextFile, name_of, read_bytes, unpacked_name
from jobs.corpus.options import Options
from jobs.corpus.readers import documents
from jobs.corpus.readers.columns import ASKED, names_role
from jobs.corpus.readers.delimited import NO_SEPARATOR, is_table, read_delimited, split_rows
from jobs.corpus.readers.grid import HEAD_ROWS, is_blank
from jobs.corpus.readers.layout import PromptLayout
from jobs.corpus.source import Source
from jobs.wording import counted, listed, quoted
from steering.errors import InputError

_NOT_DATA = {"readme", "license", "licence"}
_DATED_MESSAGE = re.compile(r"\W{0,2}\d{1,4}[./-]\d\d?[./-]\d{1,4},? \d\d?[:.]\d\d[^:]{0,8}(:\d\d)?.{0,60}?: ")


def read_text(path: Path, options: Options) -> TextFile:
    return TextFile.of(name_of(path), read_bytes(path), options.encoding)


def read_lines(file: TextFile, label: str) -> Source:
    source = file.source("a text a line", label)
    source.facts.append(f"label {quoted(label)}")
    for number, line in enumerate(file.lines(), 1):
        if line.strip():
            source.add(number, line)
    return source


def read_class(file: TextFile, label: str, options: Options, suffix: str) -> Source:
    if suffix not in documents.SUFFIXES and is_table(file, options):
        return read_delimited(file, options, label)
    _refuse_messenger_export(file)
    document = documents.paragraphs_in(file, suffix)
    if not document:
        return read_lines(file, label)
    kind, paragraphs = document
    source = file.source(f"{kind}, cut into sentences", label)
    source.facts.append(f"label {quoted(label)}")
    source.unit = "cue" if kind == "subtitles" else "line"
    for place, paragraph in paragraphs:
        for sentence in sentences_of(paragraph):
            source.add(place, sentence)
    return source


def read_prompt_list(file: TextFile, label: str, options: Options, suffix: str) -> Source:
    """Read a table with a column of prompts, or else a prompt a line, where any comma is text."""
    lines = file.lines()
    filled = [line for line in lines[:HEAD_ROWS] if line.strip()]
    has_header = names_role([filled[0].strip(' "')], ASKED, None)
    is_csv = suffix in (".csv", ".tsv")
    for separator in "" if has_header else ",;\t" if is_csv else "\t":
        rows = list(csv.reader(filled, delimiter=separator))
        is_even = is_csv and len(rows) > 1 and all(len(row) > 1 for row in rows)
        if is_even or any(names_role(row, ASKED, None) for row in rows[: HEAD_ROWS if is_csv else 1]):
            return read_delimited(file, options, label)
    if not has_header and not is_csv:
        return read_lines(file, label)
    source = file.source("one column", label)
    cells = [(number, row[0]) for number, row in split_rows(source, lines, NO_SEPARATOR) if not is_blank(row)]
    for number, cell in cells[has_header:]:
        PromptLayout({}, prompt=[0]).add(source, number, [cell])
    return source


def read_folder(folder: Path, options: Options) -> list[Source]:
    """A class for each text file (a text a line) and for each subfolder (a text a file)."""
    files, subfolders, notices = _entries(folder)
    sources = [read_class(read_text(file, options), unpacked_name(file).stem, options, _suffix(file)) for file in files]
    if lists := [quoted(file.name) for file, source in zip(files, sources, strict=True) if _lists_labels(source)]:
        notices.append(
            f"{name_of(folder)}: each file is read as a class, but labels, not texts, seem to be in {listed(lists)}. "
            "Put each text beside its label in one table, as with `paste TEXTS LABELS > table.tsv`."
        )
    sources += [read_documents(subfolder, subfolder.name, options) for subfolder in subfolders]
    if not sources:
        raise InputError(
            f"{name_of(folder)} has no .txt file or subfolder to take as a class. Name any tables in it one by one, "
            "and write the paper's corpora as yelp:DIR, goemotions:DIR or shakespeare:DIR."
        )
    sources[0].notices += notices
    return sources


def read_documents(folder: Path, label: str, options: Options) -> Source:
    files, subfolders, notices = _entries(folder)
    if subfolders:
        raise InputError(
            f"{name_of(folder)} should hold the texts of one class, but has the subfolder "
            f"{quoted(subfolders[0].name)}. Give the folder that lies directly above the classes."
        )
    source = Source(name_of(folder), ["a text a file"], unit="file", label=label, used={"encoding"})
    encodings, guesses, multiline = set(), [], 0
    for path in files:
        file = read_text(path, options)
        _refuse_messenger_export(file)
        # A text file here is one text whether or not its lines are wrapped.
        document = documents.paragraphs_in(file, _suffix(path)) if _suffix(path) in documents.SUFFIXES else None
        if document:
            source.facts.append(f"{document[0]} cut into sentences")
            for _, paragraph in document[1]:
                for sentence in sentences_of(paragraph):
                    source.add(path.name, sentence)
        else:
            source.add(path.name, file.text)
            multiline += "\n" in file.text.strip()
        encodings.add(file.encoding)
        guesses += file.notices
    source.facts += [*sorted(encodings), f"label {quoted(label)}"]
    source.notices += notices + guesses[:1]
    if multiline and not options.split_sentences:
        source.notices.append(
            f"{source.name}: each file is one text, also the {counted(multiline, 'file')} with several lines. "
            "Use --split-sentences for paragraphs, or LABEL=FILE for a sentence a line."
        )
    return source


def _suffix(path: Path) -> str:
    return unpacked_name(path).suffix.lower()


def _refuse_messenger_export(file: TextFile) -> None:
    """A message may run over several lines, so not every line has a date."""
    lines = [line for line in file.text[:10_000].split("\n") if line.strip()]
    dated = [line for line in lines if _DATED_MESSAGE.match(line)]
    if dated and 3 * len(dated) >= len(lines):
        raise InputError(
            f"{file.name} looks like a messenger's export, in which a date and a name begin each message, as in "
            f"{quoted(dated[0])}. Save one person's messages without those, or make a table of `text` and `label`."
        )


def _lists_labels(source: Source) -> bool:
    """By its name, or by lines that are all numbers."""
    is_numbers = bool(source.entries) and all(re.fullmatch(r"[-\d\s,.]+", own.text) for own in source.entries)
    return is_numbers or bool(re.search(r"(^|[\W_])(labels?|mapping)($|[\W_])", source.label or "", re.IGNORECASE))


def _entries(folder: Path) -> tuple[list[Path], list[Path], list[str]]:
    """A folder's text files, its subfolders, and a notice of anything else."""
    entries = sorted(path for path in folder.iterdir() if not path.name.startswith((".", "__MACOSX")))
    files, subfolders, others = [], [], []
    for path in entries:
        name = unpacked_name(path)
        if path.is_dir():
            subfolders.append(path)
        elif name.suffix.lower() in (".txt", "", *documents.SUFFIXES) and name.stem.lower() not in _NOT_DATA:
            files.append(path)
        else:
            others.append(quoted(path.name))
    return files, subfolders, [f"{name_of(folder)}: files that were not read: {listed(others, 5)}."] if others else []
