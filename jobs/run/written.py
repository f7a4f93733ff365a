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
FEWEST_NEUTRAL, MOST_NEUTRAL, FOR_THE_JUDGES = 16, 1024, 128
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
    """How many to write, if these rows are of one class."""
    if len({row.label for row in rows}) != 1:
        return None
    usable = len(short_enough(rows, max_chars))
    return max(FEWEST_NEUTRAL, min(usable, MOST_NEUTRAL, limit // 2 + FOR_THE_JUDGES if limit else MOST_NEUTRAL))


def count_of_orders(manifest: Manifest) -> int:
    if manifest.descriptions:
        return len(_prompts()) * (len(manifest.descriptions) + 1)
    return manifest.neutral_rows or 0


def orders(manifest: Manifest, rows: Sequence[Row]) -> list[Order]:
    """The neutral class differs from the user's rows in style alone: it answers their prompts, or else rewords them."""
    if descriptions := manifest.descriptions:
        classes = {**descriptions, neutral_label(list(descriptions)): ""}
        return [Order(label, prompt, text) for prompt in _prompts() for label, text in classes.items()]
    if not manifest.neutral_rows:
        return []
    label = neutral_label([rows[0].label])
    sample = select(rows, seed=manifest.seed, limit=None, max_chars=manifest.max_chars)
    return [
        Order(label, row.prompt) if row.prompt else Order(label, REWORD.format(row.text), original=row)
        for row in islice(cycle(sample), manifest.neutral_rows)
    ]


def rows_of(asked: Sequence[Order], texts: Sequence[str]) -> list[Row]:
    rows: dict[str, Row] = {}
    for order, text in zip(asked, map(normalised, texts), strict=True):
        prompt, original = ("", order.original.id) if order.original else (order.prompt, "")
        id_ = row_id(text, order.label, prompt)
        rows.setdefault(id_, Row(id_, text, order.label, prompt, prompt and pair_id(prompt), True, original))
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
