"""A fingerprint of a model's files, from a few megabytes of them however large the model is."""

import hashlib
import json
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from huggingface_hub import try_to_load_from_cache

SAMPLED_BYTES = 16 << 20
BLOCKS = 4  # how many are sampled from each tensor
PICKLE_SPANS = 256
SMALLEST_BLOCK = 4096
VOCABULARIES = ("tokenizer.model", "vocab.json", "vocab.txt", "merges.txt")  # used if there is no tokenizer.json
# These change with where and how a model was saved, and none of them changes a sentence's vector.
INCIDENTAL = {
    "_name_or_path",
    "name_or_path",
    "is_local",
    "local_files_only",
    "transformers_version",
    "use_cache",
    "chat_template",
}


class _Span(NamedTuple):
    name: str
    path: Path
    start: int
    end: int


def model_fingerprint(name: str, revision: str | None = None) -> str | None:
    """Return a hash of the config, the tokenizer and some blocks of every tensor.

    It is None if the model is neither a folder nor in the cache. Training changes all of a tensor, so the blocks show
    it. An edit of a few values in a large tensor may be missed.
    """
    folder = _folder(name, revision)
    if folder is None:
        return None
    digest = hashlib.sha256()
    for content in chain(_configs(folder), _vocabularies(folder), _weight_samples(folder)):
        digest.update(content)
    return digest.hexdigest()[:32]


def _folder(name: str, revision: str | None) -> Path | None:
    if Path(name).exists() or Path(name).is_absolute():
        return Path(name) if Path(name, "config.json").exists() else None
    cached = try_to_load_from_cache(name, "config.json", revision=revision)
    return Path(cached).parent if isinstance(cached, str) else None


def _configs(folder: Path) -> Iterator[bytes]:
    for path in (folder / "config.json", folder / "tokenizer_config.json"):
        if path.exists():
            config = json.loads(path.read_bytes())
            essential = {key: value for key, value in config.items() if key not in INCIDENTAL}
            yield json.dumps(essential, sort_keys=True).encode()


def _vocabularies(folder: Path) -> Iterator[bytes]:
    names = ("tokenizer.json",) if (folder / "tokenizer.json").exists() else VOCABULARIES
    for name in names:
        if (folder / name).exists():
            yield (folder / name).read_bytes()


def _weight_samples(folder: Path) -> Iterator[bytes]:
    """Yield each tensor's name and size, and evenly spaced blocks of its bytes.

    The tensors are sorted by name, so that sharding the same weights in another way changes nothing.
    """
    spans = sorted(_spans(folder))
    block_size = max(SMALLEST_BLOCK, SAMPLED_BYTES // BLOCKS // max(len(spans), 1))
    for span in spans:
        size = span.end - span.start
        yield f"{span.name} {size}".encode()
        last_offset = max(0, size - block_size)
        offsets = {last_offset * number // (BLOCKS - 1) for number in range(BLOCKS)}
        with span.path.open("rb", buffering=0) as weights:  # a buffer is 4 MB on Lustre
            for offset in sorted(offsets):
                weights.seek(span.start + offset)
                yield weights.read(min(block_size, size))


def _spans(folder: Path) -> Iterator[_Span]:
    """Yield where each tensor lies in the model's files."""
    index = folder / "model.safetensors.index.json"
    shards = set(json.loads(index.read_bytes())["weight_map"].values()) if index.exists() else set()
    single_file = folder / "model.safetensors"
    files = [single_file] if single_file.exists() else [folder / shard for shard in shards]
    for path in files:
        yield from _safetensors_spans(path)
    if not files:
        for path in folder.glob("pytorch_model*.bin"):
            yield from _pickle_spans(path)


def _safetensors_spans(path: Path) -> Iterator[_Span]:
    with path.open("rb", buffering=0) as file:
        header_size = min(int.from_bytes(file.read(8), "little"), path.stat().st_size)
        header = json.loads(file.read(header_size))
    data_start = 8 + header_size
    for name, entry in header.items():
        if name != "__metadata__":
            offsets = [data_start + offset for offset in entry["data_offsets"]]
            yield _Span(name, path, *offsets)


def _pickle_spans(path: Path) -> Iterator[_Span]:
    """Cut the file evenly, since a pickle has no index of its tensors."""
    size = path.stat().st_size
    for number in range(PICKLE_SPANS):
        start = size * number // PICKLE_SPANS
        end = size * (number + 1) // PICKLE_SPANS
        yield _Span(f"{path.name} {number}", path, start, end)
