"""Signs that a corpus which could be read is still not what its owner meant."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence

from jobs.corpus.corpus import Row, class_sizes
from jobs.corpus.options import Options
from jobs.wording import counted, listed, quoted

_MANY_CLASSES = 100
_LONG_CHARS = 200
_UNSEEN = {
    "control characters": re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]"),
    "no-break spaces": re.compile("\xa0"),
    "U+FFFD, the mark of an earlier misreading": re.compile("\ufffd"),
}


def warnings_about(rows: Sequence[Row], options: Options) -> list[str]:
    return [*_about_classes(class_sizes(rows)), *_about_texts([row.text for row in rows], options)]


def _about_classes(sizes: dict[str, int]) -> Iterator[str]:
    single = [quoted(label) for label, size in sizes.items() if size == 1]
    if len(sizes) >= _MANY_CLASSES or (len(single) == len(sizes) > 10):
        yield (
            f"There are {len(sizes):,} different labels, which most likely means the wrong column. "
            "Choose another with --label-column, or some classes with --classes."
        )
        return
    if len(sizes) == 1:
        yield "There is only one class. A style vector sets one class against the others, so training needs two."
    if single and max(sizes.values()) > 2:
        yield (
            f"Only one row is labelled {listed(single, 5)}, which may be a typo, a header or a truncated line. "
            "--classes chooses the classes to keep."
        )
    alike: dict[str, list[str]] = {}
    for label in sizes:
        plain = unicodedata.normalize("NFKC", label).casefold().rstrip(".,;:").removesuffix(".0")
        alike.setdefault(" ".join(plain.replace("_", " ").split()), []).append(quoted(label))
    for labels in alike.values():
        if len(labels) > 1:
            yield f"The labels {' and '.join(labels)} look alike but are separate classes. Spell them alike to merge."


def _about_texts(texts: Sequence[str], options: Options) -> Iterator[str]:
    if shared := [text for text, count in Counter(texts).items() if count > 1]:
        yield f"Kept {counted(len(shared), 'text')} under more than one label, such as {quoted(shared[0])}."
    unusual = [text for text in texts if not text.isprintable() or "\ufffd" in text]
    for what, pattern in _UNSEEN.items():
        if found := list(filter(pattern.search, unusual)):
            yield f"Kept {counted(len(found), 'text')} with {what}, such as {quoted(found[0])}."
    long = sum(len(text) > _LONG_CHARS for text in texts)
    if long > len(texts) / 4 and not options.split_sentences:
        yield (
            f"{long / len(texts):.0%} of the texts have over {_LONG_CHARS} characters, and long texts train slowly. "
            "--split-sentences makes a row of each sentence."
        )
