"""Data sets of the `datasets` library, on the Hugging Face hub or saved to disk."""

import json
from hashlib import sha256
from pathlib import Path
from typing import Any

import datasets

from jobs.corpus import limits
from jobs.corpus.files import name_of
from jobs.corpus.options import Options
from jobs.corpus.readers.arrow import BATCH_ROWS, read_arrow
from jobs.corpus.source import Source
from jobs.wording import cause, listed, printable, quoted
from steering.errors import InputError
from steering.files import atomic_write


def read_hub(repository: str, options: Options) -> Source:
    name = f"hf:{printable(repository)}"
    # Offline, `datasets` guesses which of its caches is meant, and misses one that was read with settings.
    key = sha256(json.dumps([repository, options.subset]).encode()).hexdigest()[:32]
    file_list = Path(datasets.config.HF_DATASETS_CACHE, "stylevec", f"{key}.json")
    try:
        if datasets.config.HF_HUB_OFFLINE and file_list.exists() and not Path(repository).exists():
            subset, loaded = _load_listed_files(file_list)
        else:
            subset, loaded = _fetch(repository, options.subset, file_list)
    except Exception as error:  # the hub, the network and each file format have errors of their own
        raise InputError(
            f"{name} cannot be loaded: {cause(error.__cause__ or error)}. Check the name and the connection, "
            "choose a config with --subset, or for a private or gated data set run `hf auth login`."
        ) from None
    source = Source(name, ["data set", f"subset {quoted(subset)}"], unit="row", used={"subset"})
    return read_loaded(source, loaded, options)


def _fetch(repository: str, subset: str | None, file_list: Path) -> tuple[str, datasets.DatasetDict]:
    """Return the config's name and its splits. List their files in `file_list`, for an offline job to read."""
    builder = datasets.load_dataset_builder(repository, subset)
    # pandas would read the sentences null and NA as missing.
    settings = {"keep_default_na": False, "na_values": [""]} if builder.name == "csv" else {}
    loaded = datasets.load_dataset(repository, subset, keep_in_memory=False, **settings)
    files_by_split = {}
    for split, cache_files in loaded.cache_files.items():
        files_by_split[split] = [cache_file["filename"] for cache_file in cache_files]
    with atomic_write(file_list) as file:
        file.write(json.dumps([builder.config.name, files_by_split]).encode())
    return builder.config.name, loaded


def _load_listed_files(file_list: Path) -> tuple[str, datasets.DatasetDict]:
    subset, files_by_split = json.loads(file_list.read_bytes())
    splits = {}
    for split, files in files_by_split.items():
        splits[split] = datasets.concatenate_datasets([datasets.Dataset.from_file(file) for file in files])
    return subset, datasets.DatasetDict(splits)


def read_saved(folder: Path, options: Options) -> Source:
    name = name_of(folder)
    try:
        loaded = datasets.load_from_disk(str(folder))
    except Exception as error:
        raise InputError(f"{name} is a damaged or incomplete data set ({cause(error)}). Save it again.") from None
    return read_loaded(Source(name, ["saved data set"], unit="row"), loaded, options)


def read_loaded(source: Source, loaded: Any, options: Options) -> Source:
    if isinstance(loaded, datasets.DatasetDict):
        splits = [str(split) for split in loaded]
        default_split = splits[0] if len(splits) == 1 else "train"
        split = options.split or default_split
        choices = listed([quoted(name) for name in splits])
        if split not in splits:
            raise InputError(f"{source.name} has no split {quoted(split)}. Give --split one of {choices}.")
        source.facts.append(f"split {quoted(split)} of {choices}" if len(splits) > 1 else f"split {quoted(split)}")
        loaded = loaded[split]
    elif options.split:
        raise InputError(f"{source.name} was saved without splits. Leave out --split.")
    limits.check_size(source.name, rows=len(loaded))
    table = loaded.with_format("arrow")
    schema = loaded.features.arrow_schema
    return read_arrow(source, schema, lambda names: table.select_columns(names).iter(BATCH_ROWS), options)
