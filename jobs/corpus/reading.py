"""Chooses the reader for each DATA argument. Readers that need a slow import are imported when they are used."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from jobs.corpus.combining import combine
from jobs.corpus.corpus import Corpus
from jobs.corpus.files import TextFile, name_of, read_bytes, unpacked_name
from jobs.corpus.options import Options, PromptOptions
from jobs.corpus.readers import paper
from jobs.corpus.readers.delimited import read_delimited
from jobs.corpus.readers.in_memory import read_in_memory
from jobs.corpus.readers.json_tables import read_json
from jobs.corpus.readers.plain_text import (
    read_class,
    read_documents,
    read_folder,
    read_prompt_list,
    read_text,
    refuse_messenger_export,
)
from jobs.corpus.source import Source
from jobs.wording import cause, printable, quoted
from steering.errors import InputError

_SAMPLE = Path(__file__).with_name("sample.tsv")
_JSON_SUFFIXES = {".json", ".jsonl", ".ndjson"}
_JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"')


def read_corpus(data: Sequence[Any], options: Options) -> Corpus:
    """Read DATA arguments and data in memory as one corpus. If `data` is empty, read the bundled sample."""
    try:
        if (options.subset or options.split) and not any(map(_is_data_set, data)):
            raise InputError("--subset and --split apply only to hf:OWNER/NAME and saved data sets. Leave them out.")
        sources = []
        for argument in data:
            sources += _read_argument(argument, options)
        return combine(sources or [_read_sample(options)], options)
    except OSError as error:
        raise InputError(
            f"{printable(str(error.filename or 'A source'))} cannot be read: {error.strerror or cause(error)}. "
            "Check the path, and see `stylevec data --help` for the forms that DATA takes."
        ) from None


def _read_sample(options: Options) -> Source:
    file = read_text(_SAMPLE, options)._replace(name="the bundled sample")
    return replace(read_delimited(file, options, None), facts=["model-written and model-labelled"])


def _read_argument(argument: Any, options: Options) -> list[Source]:
    if not isinstance(argument, str):
        return [read_in_memory(argument, options)]
    if _is_data_set(argument):
        from jobs.corpus.readers.hub import read_hub, read_saved

        if argument.startswith("hf:"):
            return [read_hub(argument.removeprefix("hf:"), options)]
        return [read_saved(_path(argument), options)]
    corpus, colon, folder = argument.partition(":")
    if colon and corpus in paper.READERS:
        return paper.READERS[corpus](_path(folder), options)
    label, equals, file = argument.partition("=")
    if equals and not _path(argument).exists():
        if not label.strip() or not file:
            raise InputError(f"{quoted(argument)} lacks a label or a file. Write LABEL=FILE, with no spaces.")
        path = _path(file)
        return [read_documents(path, label, options)] if path.is_dir() else read_file(path, options, label)
    path = _path(argument)
    return read_folder(path, options) if path.is_dir() else read_file(path, options, None)


def read_file(path: Path, options: Options, label: str | None, *, is_table: bool = False) -> list[Source]:
    """Read a file of any format. Its content decides where it can, since names are often wrong and a pipe has none."""
    name = name_of(path)
    data = read_bytes(path)
    suffix = unpacked_name(path).suffix.lower()
    if data.startswith(b"PAR1"):
        from jobs.corpus.readers.arrow import read_parquet

        return [read_parquet(name, data, options, label)]
    if data.startswith(b"PK\x03\x04"):
        from jobs.corpus.readers.excel import read_workbook

        return read_workbook(name, data, options, label)
    file = TextFile.of(name, data, options.encoding)
    if not file.text or file.text.isspace():
        raise InputError(f"{name} is empty. Export or fetch it again.")
    if suffix in _JSON_SUFFIXES or _JSON_START.match(file.text) or _is_json_list(file.text):
        return [read_json(file, options, label)]
    if label is not None and isinstance(options, PromptOptions):
        return [read_prompt_list(file, label, options, suffix)]
    if label is None and suffix == ".txt":
        refuse_messenger_export(file)
    if is_table or label is None or suffix in (".csv", ".tsv"):
        return [read_delimited(file, options, label)]
    return [read_class(file, label, options, suffix)]


def _is_json_list(text: str) -> bool:
    return bool(re.match(r'\s*\[\s*"', text) and re.search(r'"\s*\]\s*$', text[-80:]))


def _is_data_set(argument: Any) -> bool:
    if not isinstance(argument, str):
        return hasattr(argument, "column_names")
    marker_files = (_path(argument) / name for name in ("dataset_dict.json", "dataset_info.json"))
    return argument.startswith("hf:") or any(file.exists() for file in marker_files)


def _path(argument: str) -> Path:
    if not argument:  # Path would take it for the current folder
        raise InputError("A path in DATA is empty. If it came from a shell variable, set that variable.")
    # No shell expands the ~ in yelp:~/data.
    return Path(argument).expanduser() if argument.startswith("~/") else Path(argument)
