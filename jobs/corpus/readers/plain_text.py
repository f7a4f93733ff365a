"""Text files whose name or place gives the label."""

import csv
import re
from pathlib import Path

from jobs.corpus.combining import sentences_of
from jobs.corpus.files import TextFile, name_of, read_bytes, unpacked_name
from jobs.corpus.options import Options
from jobs.corpus.readers import documents
from jobs.corpus.readers.columns import PROMPT_TO_ANSWER, names_role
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
    refuse_messenger_export(file)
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
    head = [line for line in lines if line.strip()][:HEAD_ROWS]
    is_csv = suffix in (".csv", ".tsv")
    has_single_header = names_role([head[0].strip(' "')], PROMPT_TO_ANSWER, None)
    if not has_single_header:
        if _is_prompt_table(head, is_csv=is_csv):
            return read_delimited(file, options, label)
        if not is_csv:
            return read_lines(file, label)

    source = file.source("one column", label)
    rows = [(number, cells) for number, cells in split_rows(source, lines, NO_SEPARATOR) if not is_blank(cells)]
    if has_single_header:
        rows = rows[1:]
    layout = PromptLayout({}, prompt=[0])
    for number, cells in rows:
        layout.add(source, number, cells)
    return source


def _is_prompt_table(head: list[str], *, is_csv: bool) -> bool:
    """Return whether the first lines have columns. Other files than CSV need tabs, and a header in the first line."""
    separators = ",;\t" if is_csv else "\t"
    for separator in separators:
        rows = list(csv.reader(head, delimiter=separator))
        if is_csv and len(rows) > 1 and all(len(row) > 1 for row in rows):
            return True
        possible_headers = rows if is_csv else rows[:1]
        if any(names_role(row, PROMPT_TO_ANSWER, None) for row in possible_headers):
            return True
    return False


def read_folder(folder: Path, options: Options) -> list[Source]:
    """Read a class from each text file (a text a line) and from each subfolder (a text a file)."""
    files, subfolders, notices = _entries(folder)
    sources = []
    label_files = []
    for path in files:
        source = read_class(read_text(path, options), unpacked_name(path).stem, options, _suffix(path))
        sources.append(source)
        if _lists_labels(source):
            label_files.append(quoted(path.name))
    if label_files:
        notices.append(
            f"{name_of(folder)}: each file is read as a class, "
            f"but labels, not texts, seem to be in {listed(label_files)}. "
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
    encodings = set()
    encoding_notices = []
    multiline_files = 0
    for path in files:
        file = read_text(path, options)
        refuse_messenger_export(file)
        # A text file here is one text whether or not its lines are wrapped.
        document = documents.paragraphs_in(file, _suffix(path)) if _suffix(path) in documents.SUFFIXES else None
        if document:
            kind, paragraphs = document
            source.facts.append(f"{kind} cut into sentences")
            for _, paragraph in paragraphs:
                for sentence in sentences_of(paragraph):
                    source.add(path.name, sentence)
        else:
            source.add(path.name, file.text)
            if "\n" in file.text.strip():
                multiline_files += 1
        encodings.add(file.encoding)
        encoding_notices += file.notices
    source.facts += [*sorted(encodings), f"label {quoted(label)}"]
    source.notices += notices + encoding_notices[:1]
    if multiline_files and not options.split_sentences:
        source.notices.append(
            f"{source.name}: each file is one text, also the {counted(multiline_files, 'file')} with several lines. "
            "Use --split-sentences for paragraphs, or LABEL=FILE for a sentence a line."
        )
    return source


def _suffix(path: Path) -> str:
    return unpacked_name(path).suffix.lower()


def refuse_messenger_export(file: TextFile) -> None:
    """Refuse a file in which a third of the lines begin with a date. A message may run over several lines."""
    lines = [line for line in file.text[:10_000].split("\n") if line.strip()]
    dated = [line for line in lines if _DATED_MESSAGE.match(line)]
    if dated and 3 * len(dated) >= len(lines):
        raise InputError(
            f"{file.name} looks like a messenger's export, in which a date and a name begin each message, as in "
            f"{quoted(dated[0])}. Save one person's messages without those, or make a table of `text` and `label`."
        )


def _lists_labels(source: Source) -> bool:
    """Return whether a file seems to hold labels, by its name or because all its lines are numbers."""
    if source.entries and all(re.fullmatch(r"[-\d\s,.]+", entry.text) for entry in source.entries):
        return True
    return bool(re.search(r"(^|[\W_])(labels?|mapping)($|[\W_])", source.label or "", re.IGNORECASE))


def _entries(folder: Path) -> tuple[list[Path], list[Path], list[str]]:
    """Return a folder's text files, its subfolders, and a notice of any other files."""
    entries = sorted(path for path in folder.iterdir() if not path.name.startswith((".", "__MACOSX")))
    files = []
    subfolders = []
    others = []
    for path in entries:
        name = unpacked_name(path)
        if path.is_dir():
            subfolders.append(path)
        elif name.suffix.lower() in (".txt", "", *documents.SUFFIXES) and name.stem.lower() not in _NOT_DATA:
            files.append(path)
        else:
            others.append(quoted(path.name))
    notices = [f"{name_of(folder)}: files that were not read: {listed(others, 5)}."] if others else []
    return files, subfolders, notices
