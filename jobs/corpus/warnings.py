"""Signs that a corpus which could be read is still not what its owner meant."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence

from jobs.corpus.corpus import Row, class_sizes
from jobs.corpus.options import NO_COLUMN, Options
from jobs.corpus.source import Source
from jobs.wording import counted, listed, quoted

_MANY_CLASSES = 100
_APPLIES_TO = {
    "text_column": "a table with a text a row (--separator makes one of a text file)",
    "label_column": "a table that is named without LABEL=",
    "prompt_column": "a table",
    "class_columns": "a table that is named without LABEL=",
    "separator": "a table in a text file",
    "encoding": "a text file",
    "subset": "a data set on the hub",
}
_SUSPECT_CHARACTERS = {
    "control characters": re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]"),
    "no-break spaces": re.compile("\xa0"),
    "U+FFFD, the mark of an earlier misreading": re.compile("\ufffd"),
}


def warnings_about(rows: Sequence[Row], sources: Sequence[Source], options: Options) -> list[str]:
    return [
        *_about_flags(sources, options),
        *_about_keys(sources),
        *_about_classes(class_sizes(rows)),
        *_about_texts(rows),
    ]


def _about_flags(sources: Sequence[Source], options: Options) -> Iterator[str]:
    used = {name for source in sources for name in source.used}
    for flag, value in options.given():
        name = flag.removeprefix("--").replace("-", "_")
        if name == "prompt_column" and value == NO_COLUMN:
            continue
        if name in _APPLIES_TO and name not in used:
            yield f"{flag} had no effect. It is for {_APPLIES_TO[name]}, and DATA has none."


def _about_keys(sources: Sequence[Source]) -> Iterator[str]:
    for source in sources:
        if source.unread:
            keys = [quoted(key) for key in sorted(source.unread)]
            yield f"{source.name}: the answers are read without {listed(keys)}, although they may depend on that."


def _about_classes(sizes: dict[str, int]) -> Iterator[str]:
    singletons = [quoted(label) for label, size in sizes.items() if size == 1]
    are_all_singletons = len(singletons) == len(sizes)
    if len(sizes) >= _MANY_CLASSES or (are_all_singletons and len(sizes) > 10):
        yield (
            f"There are {len(sizes):,} different labels, which most likely means the wrong column. "
            "Choose another with --label-column, or some classes with --classes."
        )
        return
    if len(sizes) == 1:
        yield "There is only one class, so the model will write a neutral one to set it against."
    if singletons and max(sizes.values()) > 2:
        yield (
            f"Only one row is labelled {listed(singletons, 5)}, which may be a typo, a header or a truncated line. "
            "--classes chooses the classes to keep."
        )
    alike: dict[str, list[str]] = {}
    for label in sizes:
        plain = unicodedata.normalize("NFKC", label).casefold().rstrip(".,;:").removesuffix(".0")
        plain = " ".join(plain.replace("_", " ").split())
        alike.setdefault(plain, []).append(quoted(label))
    for labels in alike.values():
        if len(labels) > 1:
            yield f"The labels {' and '.join(labels)} look alike but are separate classes. Spell them alike to merge."


def _about_texts(rows: Sequence[Row]) -> Iterator[str]:
    label_counts = Counter((row.text, row.prompt) for row in rows)
    shared = [text for (text, _), count in label_counts.items() if count > 1]
    if shared:
        yield f"Kept {counted(len(shared), 'text')} under more than one label, such as {quoted(shared[0])}."

    prompted = sum(bool(row.prompt) for row in rows)
    if 0 < prompted < len(rows):
        yield f"Only {prompted:,} of the rows have a prompt. A vector may carry that difference as well as the style."

    texts = [row.text for row in rows]
    prompts = dict.fromkeys(row.prompt for row in rows)
    unusual = [text for text in (*texts, *prompts) if not text.isprintable() or "\ufffd" in text]
    for description, pattern in _SUSPECT_CHARACTERS.items():
        matching = [text for text in unusual if pattern.search(text)]
        if matching:
            yield f"Kept {counted(len(matching), 'text')} with {description}, such as {quoted(matching[0])}."
