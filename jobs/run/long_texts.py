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
# These are approximate, since a text is cut by its characters.
FEWEST_SENTENCE_TOKENS = 6
MOST_SENTENCE_TOKENS = 24
CONTEXT_TOKENS = 8  # of the words before a sentence

# A space goes with the word after it, as it does in tokens.
_CLOSING = r"[\"'”’»)\]*_]*"  # noqa: RUF001
_SENTENCE_END = re.compile(rf"\n(?!\n)|[.!?…؟।]{_CLOSING}(?= +\S)|[。！？]+[」』）”]*+(?!\n)")  # noqa: RUF001
_CLAUSE_END = re.compile(rf"[,;:،]{_CLOSING}(?= )|[，、；：]")  # noqa: RUF001
_WORD_END = re.compile(r"\S(?= )")


def cuts_of(lm: "LanguageModel", texts: Sequence[str], lengths: Sequence[int]) -> list[str]:
    """Return the column `cuts` of `corpus.parquet`, given each text's length in tokens. A short text's is empty."""
    column = []
    for text, tokens in zip(texts, lengths, strict=True):
        if tokens > LONG_TEXT:
            cuts = _cut(lm, text, before=0, start=0, end=len(text), tokens=tokens)
            column.append(json.dumps(cuts, separators=(",", ":")))
        else:
            column.append("")
    return column


def _cut(
    lm: "LanguageModel", text: str, before: int, start: int, end: int, tokens: int
) -> list[tuple[int, int, int, int]]:
    """Cut `text[start:end]` into sentences, and return `(before, start, end, tokens)` for each.

    A sentence's context is `text[before:start]`. A piece whose script takes more tokens than the rest of the text comes
    out too long, and is cut again.
    """
    from steering.model.sentences import continuations

    if tokens <= LONG_TEXT or end - start == 1:
        return [(before, start, end, tokens)]

    spans = []
    for piece_before, piece_start, piece_end in _spans(text[start:end], (end - start) / tokens):
        context_start = before if piece_start == 0 else start + piece_before
        spans.append((context_start, start + piece_start, start + piece_end))
    pieces = [(text[context_start:first], text[first:last]) for context_start, first, last in spans]

    cuts = []
    for span, (_, token_ids) in zip(spans, continuations(lm, pieces), strict=True):
        cuts += _cut(lm, text, *span, len(token_ids))
    return cuts


def in_sentences(rows: pa.Table) -> pa.Table:
    """Replace each long text's row with a row for each of its sentences, and the column `cuts` with `before`."""
    if "cuts" not in rows.column_names:
        return rows

    source_rows: list[int] = []
    sentences: list[tuple[str, str, int, str]] = []
    columns = rows.select(["id", "text", "tokens", "cuts"]).to_pydict().values()
    for row_number, (key, text, tokens, cuts) in enumerate(zip(*columns, strict=True)):
        pieces = [
            (f"{key}.{number}", text[start:end], length, text[before:start])
            for number, (before, start, end, length) in enumerate(json.loads(cuts or "[]"))
        ]
        if not pieces:
            pieces = [(key, text, tokens, "")]
        source_rows += [row_number] * len(pieces)
        sentences += pieces

    types = {"id": pa.string(), "text": pa.string(), "tokens": pa.int64(), "before": pa.string()}
    new_columns = {}
    for position, (name, column_type) in enumerate(types.items()):
        new_columns[name] = pa.array([sentence[position] for sentence in sentences], column_type)

    if "prompt" in rows.column_names:  # encoded, or else each sentence would have a copy of it
        rows = rows.set_column(rows.column_names.index("prompt"), "prompt", rows["prompt"].dictionary_encode())
    inherited = rows.drop_columns(["id", "text", "tokens", "cuts"]).take(pa.array(source_rows, pa.int64()))
    names = ["before" if name == "cuts" else name for name in rows.column_names]
    return pa.table({name: new_columns[name] if name in new_columns else inherited[name] for name in names})


def as_sentences(lm: "LanguageModel", rows: Sequence[Row]) -> pa.Table:
    """Cut rows that are in no run, and return them as `in_sentences` does."""
    columns = {}
    for name in ("id", "text", "label", "prompt"):
        columns[name] = [getattr(row, name) for row in rows]
    lengths = [len(token_ids) for token_ids in lm.encode(columns["text"])]
    cuts = cuts_of(lm, columns["text"], lengths)
    return in_sentences(pa.table({**columns, "tokens": lengths, "cuts": cuts}))


def text_id(key: str) -> str:
    """Return the id of the corpus row that a sentence is from."""
    return key.partition(".")[0]


def _spans(text: str, token_chars: float) -> Iterator[tuple[int, int, int]]:
    """Yield where each sentence's context begins, and where the sentence begins and ends."""
    fewest_chars = max(1, round(FEWEST_SENTENCE_TOKENS * token_chars))
    most_chars = max(1, round(MOST_SENTENCE_TOKENS * token_chars))
    context_chars = max(1, round(CONTEXT_TOKENS * token_chars))
    start = 0
    while start < len(text):
        end = _sentence_end(text, start, fewest_chars, most_chars)
        yield _context_start(text, start, context_chars), start, end
        start = end


def _sentence_end(text: str, start: int, fewest_chars: int, most_chars: int) -> int:
    """A sentence that is too long is cut after a clause, or else after a word, or else anywhere."""
    low = start + fewest_chars
    high = min(start + most_chars, len(text) - fewest_chars)
    sentence_ends = _match_ends(_SENTENCE_END, text, low, high)
    if sentence_ends:
        return sentence_ends[0]
    if len(text) - start <= most_chars:
        return len(text)
    for pattern in (_CLAUSE_END, _WORD_END):
        ends = _match_ends(pattern, text, low, high)
        if ends:
            return ends[-1]
    return max(low, high)


def _context_start(text: str, start: int, context_chars: int) -> int:
    """The context begins with a whole word, if one begins within reach."""
    earliest = start - context_chars
    if earliest <= 0:
        return 0
    word_ends = _match_ends(_WORD_END, text, earliest, start - 1)
    return word_ends[0] + 1 if word_ends else earliest


def _match_ends(pattern: re.Pattern[str], text: str, low: int, high: int) -> list[int]:
    """Return the ends of the matches from `low` to `high`. The search goes further, since the patterns look ahead."""
    return [match.end() for match in pattern.finditer(text, low - 1, high + 4) if match.end() <= high]
