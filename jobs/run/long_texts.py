"""A long text trains sentence by sentence, since a whole one needs steps in proportion to its length.

Each sentence follows the last few words before it. A vector acts at every position, so each step reads those words
again, and with all of the text before it a run's time would still grow with the square of the length.
"""

import json
import re
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import pyarrow as pa

from jobs.corpus import Row

if TYPE_CHECKING:
    from steering.model.language_model import LanguageModel

# A run stores its cuts, but one whose corpus is mended is cut again, and its ids must then mean the same sentences.
LONG_TEXT = 40  # a text of more tokens is cut
FEWEST, MOST, BEFORE = 6, 24, 8  # about so many tokens: of a sentence, and of the words before it

# A space goes with the word after it, as it does in tokens.
_CLOSING = r"[\"'”’»)\]*_]*"  # noqa: RUF001
_SENTENCE_END = re.compile(rf"\n(?!\n)|[.!?…؟।]{_CLOSING}(?= +\S)|[。！？]+[」』）”]*+(?!\n)")  # noqa: RUF001
_CLAUSE_END = re.compile(rf"[,;:،]{_CLOSING}(?= )|[，、；：]")  # noqa: RUF001
_WORD_END = re.compile(r"\S(?= )")


def cuts_of(lm: "LanguageModel", texts: Sequence[str], lengths: Sequence[int]) -> list[str]:
    """The column `cuts` of `corpus.parquet`, from each text's length in tokens. It is empty for a short text."""
    from steering.model.sentences import continuations

    def cuts(text: str, before: int, start: int, end: int, tokens: int) -> list[tuple[int, int, int, int]]:
        """A piece whose script takes more tokens than the rest of the text comes out long, and is cut in its turn."""
        if tokens <= LONG_TEXT or end - start == 1:
            return [(before, start, end, tokens)]
        inner = _spans(text[start:end], (end - start) / tokens)
        spans = [(start + words if first else before, start + first, start + last) for words, first, last in inner]
        found = continuations(lm, [(text[words:first], text[first:last]) for words, first, last in spans])
        return [own for span, (_, ids) in zip(spans, found, strict=True) for own in cuts(text, *span, len(ids))]

    return [
        json.dumps(cuts(text, 0, 0, len(text), tokens), separators=(",", ":")) if tokens > LONG_TEXT else ""
        for text, tokens in zip(texts, lengths, strict=True)
    ]


def in_sentences(rows: pa.Table) -> pa.Table:
    """Rows of the corpus, with a row for each sentence in place of a long text's, and with `before` for `cuts`."""
    if "cuts" not in rows.column_names:
        return rows
    places, changed = list[int](), list[tuple[str, str, int, str]]()
    columns = rows.select(["id", "text", "tokens", "cuts"]).to_pydict().values()
    for place, (key, text, tokens, cuts) in enumerate(zip(*columns, strict=True)):
        sentences = [
            (f"{key}.{number}", text[start:end], length, text[before:start])
            for number, (before, start, end, length) in enumerate(json.loads(cuts or "[]"))
        ] or [(key, text, tokens, "")]
        places += [place] * len(sentences)
        changed += sentences
    types = {"id": pa.string(), "text": pa.string(), "tokens": pa.int64(), "before": pa.string()}
    new = {name: pa.array([own[at] for own in changed], kind) for at, (name, kind) in enumerate(types.items())}
    if (at := rows.schema.get_field_index("prompt")) >= 0:  # or each sentence would have a copy of it
        rows = rows.set_column(at, "prompt", rows["prompt"].dictionary_encode())
    kept = rows.drop_columns([name for name in (*types, "cuts") if name != "before"]).take(pa.array(places, pa.int64()))
    names = ["before" if name == "cuts" else name for name in rows.column_names]
    return pa.table({name: new[name] if name in new else kept[name] for name in names})


def as_sentences(lm: "LanguageModel", rows: Sequence[Row]) -> pa.Table:
    """The same for rows that are in no run."""
    columns = {name: [getattr(row, name) for row in rows] for name in ("id", "text", "label", "prompt")}
    lengths = list(map(len, lm.encode(columns["text"])))
    return in_sentences(pa.table({**columns, "tokens": lengths, "cuts": cuts_of(lm, columns["text"], lengths)}))


def text_id(key: str) -> str:
    """From a sentence's id, that of its row in the corpus."""
    return key.partition(".")[0]


def _spans(text: str, token_chars: float) -> Iterator[tuple[int, int, int]]:
    """Where the words before each sentence begin, and where it begins and ends.

    A sentence that is too long is cut after a clause, or else after a word, or else anywhere.
    """
    fewest, most, context = (max(1, round(count * token_chars)) for count in (FEWEST, MOST, BEFORE))
    start = 0
    while start < len(text):
        low, high = start + fewest, min(start + most, len(text) - fewest)
        sentences, clauses, words = (_ends(own, text, low, high) for own in (_SENTENCE_END, _CLAUSE_END, _WORD_END))
        too_long = [*clauses[-1:], *words[-1:], max(low, high)] if len(text) - start > most else []
        end = [*sentences, *too_long, len(text)][0]
        earliest = max(0, start - context)
        yield [*(own + 1 for own in _ends(_WORD_END, text, earliest, start - 1) if earliest), earliest][0], start, end
        start = end


def _ends(pattern: re.Pattern[str], text: str, low: int, high: int) -> list[int]:
    """Of its matches, from `low` to `high`. The search goes a little further, since the patterns look ahead."""
    return [end for own in pattern.finditer(text, low - 1, high + 4) if (end := own.end()) <= high]
