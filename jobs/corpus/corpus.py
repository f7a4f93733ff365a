"""A corpus: distinct labelled rows, an account of how they were read, and the order in which they are sampled."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from hashlib import sha256
from itertools import compress
from typing import NamedTuple

from jobs.corpus.source import Source
from jobs.wording import counted, excerpt, listed
from steering.interleaving import interleaved

ID_CHARS = 32
HELD_OUT_ROWS = 2500  # the most that are held out, over all classes
HELD_OUT_OF_A_CLASS = 100  # each class may still hold out this many, however many classes there are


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
    pair: str = ""  # shared by the rows from one line of a table, or else by those with one prompt
    model_written: bool = False
    original: str = ""  # the id of the row that this one rewords


@dataclass(frozen=True)
class Corpus:
    rows: list[Row]  # in the order read, with distinct ids
    sources: list[str]  # a line for each source, which says how it was read
    skipped: list[str]  # a line for each reason, with a count and an example
    notices: list[str]
    places: dict[str, str] = field(default_factory=dict)  # by id, where each row with a prompt was read

    def brief(self) -> str:
        """Return a few lines on how the corpus was read. They are safe to print."""
        sources = self.sources
        if len(sources) > 6:
            sources = [*sources[:5], f"{len(sources) - 5} more"]
        lines = [f"Read {source}" for source in sources]
        lines.append(census(self.rows))
        lines += [f"Skipped {line}" for line in self.skipped]
        lines += [f"Note: {notice}" for notice in self.notices]
        return "\n".join(lines)


def class_sizes(rows: Iterable[Row]) -> dict[str, int]:
    """Return the number of rows in each class, largest first."""
    sizes = Counter(row.label for row in rows)
    largest_first = sorted(sizes, key=lambda label: (-sizes[label], label))
    return {label: sizes[label] for label in largest_first}


def census(rows: Sequence[Row]) -> str:
    sizes = [f"{excerpt(label, 30)} {size:,}" for label, size in class_sizes(rows).items()]
    return f"{counted(len(rows), 'row')} in {counted(len(sizes), 'class')}: {listed(sizes)}"


def skip_lines(sources: Sequence[Source]) -> list[str]:
    """Return a line for each reason why rows were skipped, with their count and the first example."""
    totals = Counter[str]()
    examples: dict[str, str] = {}
    for source in sources:
        totals += source.skipped
        for reason, example in source.examples.items():
            examples.setdefault(reason, example)
    return [f"{counted(count, 'row')}: {reason} ({examples[reason]})" for reason, count in totals.most_common()]


def digest(rows: Iterable[Row]) -> str:
    """Return a hash of the rows that does not depend on their order or on the format of their file."""
    return sha256("".join(sorted(row.id for row in rows)).encode()).hexdigest()[:32]


def select(rows: Sequence[Row], *, seed: int, limit: int | None, max_chars: int | None) -> list[Row]:
    """Return the first `limit` rows in sample order, of those that are shorter than `max_chars`.

    The order depends only on the rows' ids and the seed, so a larger limit only appends.
    """

    def rank(row: Row) -> bytes:
        """Rank by prompt and original first, so that classes sample the same prompts, and a row its rewording."""
        keys = (row.prompt, row.original, row.id)
        return b"".join(sha256(f"{seed}\t{key}".encode()).digest() for key in keys if key)

    ranked = sorted(short_enough(rows, max_chars), key=rank)
    order = round_robin(row.label for row in ranked)
    return [ranked[index] for index in order[:limit]]


def held_out_ids(rows: Sequence[Row], share: float, max_chars: int | None = None) -> set[str]:
    """Return the ids of the rows that no vector may see: this share of each class, up to what the judges need.

    They are the same for every seed and limit, so that all runs of a study are tested alike.
    """
    if not share:
        return set()
    classes = defaultdict(list)
    for row in select(rows, seed=0, limit=None, max_chars=max_chars):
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
    """Return the rows under `max_chars`. Model-written rows are exempt, and a pair is kept or dropped whole."""
    if not max_chars:
        return list(rows)
    is_short = [len(row.text) < max_chars or row.model_written for row in rows]
    is_kept = in_whole_pairs(is_short, [row.pair for row in rows], [row.label for row in rows])
    return list(compress(rows, is_kept))


def in_whole_pairs(is_kept: Sequence[bool], pairs: Sequence[str], labels: Sequence[str]) -> list[bool]:
    """Keep a pair's rows only if all of them are kept. A prompt with two answers of one class is not a pair."""
    broken_pairs = {pair for pair, kept in zip(pairs, is_kept, strict=True) if pair and not kept}
    answer_counts = Counter(zip(pairs, labels, strict=True))
    broken_pairs -= {pair for (pair, _), count in answer_counts.items() if count > 1}
    return [kept and pair not in broken_pairs for pair, kept in zip(pairs, is_kept, strict=True)]


def round_robin(labels: Iterable[str]) -> list[int]:
    """Return the rows' indices in round-robin order over the classes. Each class keeps its own order."""
    indices_by_class: dict[str, list[int]] = defaultdict(list)
    for index, label in enumerate(labels):
        indices_by_class[label.casefold()].append(index)
    return interleaved(indices_by_class[label] for label in sorted(indices_by_class))
