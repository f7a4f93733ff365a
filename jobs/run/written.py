"""The rows that the model writes for a run: which they are, and `written.json`, which keeps them."""

import hashlib
import json
from collections.abc import Sequence
from itertools import cycle, islice
from pathlib import Path
from typing import NamedTuple

import msgspec

from jobs.corpus import Row, select
from jobs.corpus.chats import normalised
from jobs.corpus.corpus import pair_id, row_id, short_enough
from jobs.run.files import Identity, unless_gone
from jobs.run.folder import neutral_label
from jobs.run.manifest import Manifest
from steering.errors import InputError
from steering.files import atomic_write

NAME = "written.json"
# These must never change, since a text that a run has written is tied to its prompt by its place.
PROMPTS = Path(__file__).with_name("written_prompts.txt")
FEWEST_NEUTRAL = 16
MOST_NEUTRAL = 1024
FOR_THE_JUDGES = 128  # neutral rows beyond those that `--limit` takes
REWORD = "Rewrite this in plain, everyday language. Give only the rewritten text.\n\n{}"


class Order(NamedTuple):
    """What the model is asked, in order to write one row."""

    label: str
    prompt: str
    description: str = ""  # follows the prompt while the model writes, and is no part of the row
    original: Row | None = None  # where the prompt asks to reword it, and is no part of the row either


class _WrittenFile(msgspec.Struct):
    run: str | None
    texts: list[str]
    seconds: float = 0.0


def neutral_rows(rows: Sequence[Row], limit: int | None, max_chars: int | None) -> int | None:
    """Return how many neutral rows the model should write, or None unless these rows are of one class."""
    if len({row.label for row in rows}) != 1:
        return None
    usable = len(short_enough(rows, max_chars))
    count = min(usable, MOST_NEUTRAL)
    if limit:
        count = min(count, limit // 2 + FOR_THE_JUDGES)
    return max(FEWEST_NEUTRAL, count)


def count_of_orders(manifest: Manifest) -> int:
    if manifest.descriptions:
        return len(_prompts()) * (len(manifest.descriptions) + 1)
    return manifest.neutral_rows or 0


def orders(manifest: Manifest, rows: Sequence[Row]) -> list[Order]:
    """Return what the model is asked for each row that it writes.

    The neutral class should differ from the user's rows only in style, so it answers their prompts or rewords them.
    """
    asked = []
    if manifest.descriptions:
        descriptions = {**manifest.descriptions, neutral_label(list(manifest.descriptions)): ""}
        for prompt in _prompts():
            asked += [Order(label, prompt, description) for label, description in descriptions.items()]
    elif manifest.neutral_rows:
        label = neutral_label([rows[0].label])
        sample = select(rows, seed=manifest.seed, limit=None, max_chars=manifest.max_chars)
        for row in islice(cycle(sample), manifest.neutral_rows):
            if row.prompt:
                asked.append(Order(label, row.prompt))
            else:
                asked.append(Order(label, REWORD.format(row.text), original=row))
    return asked


def rows_of(asked: Sequence[Order], texts: Sequence[str]) -> list[Row]:
    rows: dict[str, Row] = {}
    for order, text in zip(asked, map(normalised, texts), strict=True):
        prompt = "" if order.original else order.prompt
        original = order.original.id if order.original else ""
        pair = pair_id(prompt) if prompt else ""
        key = row_id(text, order.label, prompt)
        rows.setdefault(key, Row(key, text, order.label, prompt, pair, model_written=True, original=original))
    return [row for row in rows.values() if row.text]


def load_texts(run: Identity) -> tuple[list[str], float]:
    """Return the texts that are written so far, in the order of `orders`, and the seconds that they took."""
    with unless_gone():
        try:
            stored = msgspec.json.decode(_path(run).read_bytes(), type=_WrittenFile)
        except ValueError:
            raise InputError(f"{_path(run)} is damaged. Delete it, and the model writes its rows again.") from None
        if stored.run == run.id:
            return stored.texts, stored.seconds
    return [], 0.0


def save_texts(run: Identity, texts: list[str], seconds: float) -> None:
    run.require_current()
    with atomic_write(_path(run)) as file:
        file.write(json.dumps({"run": run.id, "texts": texts, "seconds": seconds}, indent=0).encode())


def _prompts() -> list[str]:
    lines = set(PROMPTS.read_text("utf-8").splitlines())
    return sorted(lines, key=lambda line: hashlib.sha256(line.encode()).digest())


def _path(run: Identity) -> Path:
    return run.folder / NAME
