"""The rows that the model writes for a run: which they are, and `written.json`, which keeps them."""

import json
from collections.abc import Sequence
from itertools import cycle, islice
from pathlib import Path
from typing import NamedTuple

import msgspec

from jobs.corpus import Row, select
from jobs.corpus.chats import normalised
from jobs.corpus.corpus import pair_id, row_id
from jobs.run.guards import Identity, unless_gone
from jobs.run.manifest import Manifest
from steering.errors import InputError
from steering.evaluation.prompt_sets import shuffled
from steering.files import atomic_write
from trainer.refining.material import bundled_prompts

NAME = "written.json"
NEUTRAL_LABELS = ("neutral", "plain", "unstyled")  # the first that the user has not taken
FEWEST_NEUTRAL, MOST_NEUTRAL, FOR_THE_JUDGES = 16, 1024, 128
PROMPTS = 120  # the first bundled ones. They must never change, since a stored text is tied to its prompt by its place


class Order(NamedTuple):
    """For one row."""

    label: str
    prompt: str
    description: str = ""  # follows the prompt while the model writes, and is no part of the row
    is_sentence: bool = False  # whether the row is the answer's first sentence alone, with no prompt


class _File(msgspec.Struct):
    run: str | None
    texts: list[str]


def neutral_rows(rows: Sequence[Row], limit: int | None) -> int | None:
    """How many to write, if these rows are of one class."""
    if len({row.label for row in rows}) != 1:
        return None
    return max(FEWEST_NEUTRAL, min(len(rows), MOST_NEUTRAL, limit // 2 + FOR_THE_JUDGES if limit else MOST_NEUTRAL))


def orders(manifest: Manifest, rows: Sequence[Row]) -> list[Order]:
    """The neutral class is like the user's rows in form: answers to the same prompts, or else sentences."""
    prompts = shuffled(bundled_prompts()[:PROMPTS])
    if descriptions := manifest.descriptions:
        classes = {**descriptions, _neutral(list(descriptions)): ""}
        return [Order(label, prompt, text) for prompt in prompts for label, text in classes.items()]
    if not manifest.neutral_rows:
        return []
    label, bundled = _neutral([rows[0].label]), cycle(prompts)
    sample = select(rows, seed=manifest.seed, limit=None, max_chars=manifest.max_chars)
    return [
        Order(label, row.prompt or next(bundled), is_sentence=not row.prompt)
        for row in islice(cycle(sample), manifest.neutral_rows)
    ]


def rows_of(asked: Sequence[Order], texts: Sequence[str]) -> list[Row]:
    rows = {}
    for order, text in zip(asked, map(normalised, texts), strict=True):
        prompt = "" if order.is_sentence else order.prompt
        row = Row(row_id(text, order.label, prompt), text, order.label, prompt, prompt and pair_id(prompt), True)
        rows[row.id] = row
    return [row for row in rows.values() if row.text]


def load_texts(run: Identity) -> list[str]:
    """Those of the first orders."""
    with unless_gone():
        try:
            stored = msgspec.json.decode(_path(run).read_bytes(), type=_File)
        except ValueError:
            raise InputError(f"{_path(run)} is damaged. Delete it, and the model writes its rows again.") from None
        return stored.texts if stored.run == run.id else []
    return []


def save_texts(run: Identity, texts: list[str]) -> None:
    run.require_current()
    with atomic_write(_path(run)) as file:
        file.write(json.dumps({"run": run.id, "texts": texts}, indent=0).encode())


def _path(run: Identity) -> Path:
    return run.folder / NAME


def _neutral(labels: Sequence[str]) -> str:
    taken = {label.casefold() for label in labels}
    return next((label for label in NEUTRAL_LABELS if label not in taken), f"not {max(labels, key=len)}")
