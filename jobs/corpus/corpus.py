"""A corpus: distinct labelled rows, an account of how they were read, and the order in which they are sampled."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from hashlib import sha256
from itertools import chain, compress, zip_longest
from typing import NamedTuple

from jobs.corpus.source import Source
from jobs.wording import counted, excerpt, listed

ID_CHARS = 32
HELD_OUT_ROWS = 2500  # at most, of all classes together
HELD_OUT_OF_A_CLASS = 100  # but a class may have this many, however many classes there are


def row_id(text: str, label: str, prompt: str = "") -> str:
    identity = json.dumps([label.casefold(), prompt, text]) if prompt else f"{label.casefold()}\t{text}"
    return sha256(identity.encode()).hexdigest()[:ID_CHARS]


def pair_id(identity: str) -> str:
    return sha256(identity.encode()).hexdigest()[:16]


class Row(NamedTuple):
    id: str
    text: str
    label: str
    prompt: str = ""  # what the text answers, as `chats.prompt_of` writes it
    pair: str = ""  # the same for the rows of one line of a table, or else of one prompt
    model_written: bool = False
    original: str = ""  # the id of the row that this one rewords


@dataclass(frozen=True)
class Corpus:
    rows: list[Row]  # in the order read, with distinct ids
    sources: list[str]  # a line for each, with what was understood of it
    skipped: list[str]  # a line for each reason, with a count and an example
    notices: list[str]
    places: dict[str, str] = field(default_factory=dict)  # of the rows that have a prompt, by id

    def brief(self) -> str:
        """The account in a few lines, safe to print."""
        sources = self.sources if len(self.sources) <= 6 else [*self.sources[:5], f"{len(self.sources) - 5} more"]
        return "\n".join(
            [
                *(f"Read {source}" for source in sources),
                census(self.rows),
                *(f"Skipped {line}" for line in self.skipped),
                *(f"Note: {notice}" for notice in self.notices),
            ]
        )


def class_sizes(rows: Iterable[Row]) -> dict[str, int]:
    """Largest first."""
    return dict(sorted(Counter(row.label for row in rows).items(), key=lambda item: (-item[1], item[0])))


def census(rows: Sequence[Row]) -> str:
    sizes = [f"{excerpt(label, 30)} {size:,}" for label, size in class_sizes(rows).items()]
    return f"{counted(len(rows), 'row')} in {counted(len(sizes), 'class')}: {listed(sizes)}"


def skip_lines(sources: Sequence[Source]) -> list[str]:
    totals = sum((source.skipped for source in sources), Counter[str]())
    examples = {reason: example for source in reversed(sources) for reason, example in source.examples.items()}
    return [f"{counted(count, 'row')}: {reason} ({examples[reason]})" for reason, count in totals.most_common()]


def digest(rows: Iterable[Row]) -> str:
    """The same for the same rows, whatever their order or file format."""
    return sha256("".join(sorted(row.id for row in rows)).encode()).hexdigest()[:32]


def select(rows: Sequence[Row], *, seed: int, limit: int | None, max_chars: int | None) -> list[Row]:
    """Of the rows that are shorter than `max_chars`, the first `limit` in sample order.

    The order depends only on the rows' ids and the seed, so a larger limit only appends.
    """

    def rank(row: Row) -> bytes:
        """So that a sample has the classes' answers to the same prompts, and each row with its rewording."""
        keys = (row.prompt, row.original, row.id)
        return b"".join(sha256(f"{seed}\t{key}".encode()).digest() for key in keys if key)

    ranked = sorted(short_enough(rows, max_chars), key=rank)
    return [ranked[place] for place in in_turns(row.label for row in ranked)[:limit]]


def held_out_ids(rows: Sequence[Row], share: float, max_chars: int | None = None) -> set[str]:
    """Return the ids of the rows that no vector may see: this share of each class, up to what the judges need.

    They are the same for every seed and limit, so that all runs of a study are tested alike.
    """
    classes = defaultdict(list)
    for row in select(rows, seed=0, limit=None, max_chars=max_chars) if share else ():
        classes[row.label].append(row)
    held_out: list[Row] = []
    for members in classes.values():
        count = min(int(share * len(members)), rows_for_judges(len(classes)))
        held_out += members[len(members) - count :]

    # What the model wrote for a row that is held out would give that row away.
    ids = {row.id for row in held_out}
    prompts = {row.prompt for row in held_out if not row.model_written}
    prompts -= {row.prompt for row in rows if not row.model_written and row.id not in ids}
    for row in rows:
        if row.model_written and (row.original in ids or (row.prompt and row.prompt in prompts)):
            ids.add(row.id)
    return ids


def rows_for_judges(classes: int) -> int:
    """Return the most rows of one class that a judge is fitted on."""
    return max(HELD_OUT_ROWS // classes, HELD_OUT_OF_A_CLASS)


def short_enough(rows: Sequence[Row], max_chars: int | None) -> list[Row]:
    """`max_chars` does not apply to what the model wrote, and it leaves no half of a pair."""
    if not max_chars:
        return list(rows)
    is_short = [len(row.text) < max_chars or row.model_written for row in rows]
    return list(compress(rows, in_whole_pairs(is_short, [row.pair for row in rows], [row.label for row in rows])))


def in_whole_pairs(is_kept: Sequence[bool], pairs: Sequence[str], labels: Sequence[str]) -> list[bool]:
    """Keeps a pair's rows only if all are kept. A prompt with two answers of one class makes no pair."""
    broken = {pair for pair, kept in zip(pairs, is_kept, strict=True) if pair and not kept}
    broken -= {pair for (pair, _), count in Counter(zip(pairs, labels, strict=True)).items() if count > 1}
    return [kept and pair not in broken for pair, kept in zip(pairs, is_kept, strict=True)]


def in_turns(labels: Iterable[str]) -> list[int]:
    """The rows' places, ordered so that the classes take turns. Each class keeps its own order."""
    classes: dict[str, list[int]] = defaultdict(list)
    for place, label in enumerate(labels):
        classes[label.casefold()].append(place)
    turns = zip_longest(*(classes[label] for label in sorted(classes)))
    return [place for place in chain.from_iterable(turns) if place is not None]
