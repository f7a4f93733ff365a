"""Combines sources into one corpus, with one spelling for each class, normalised texts and no duplicate rows."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from sentencex import segment

from jobs.corpus import limits
from jobs.corpus.chats import TEMPLATED, is_templated, normalised, without_reasoning
from jobs.corpus.corpus import Corpus, Row, pair_id, row_id, skip_lines
from jobs.corpus.options import Options
from jobs.corpus.source import Source, SourceRow
from jobs.corpus.warnings import warnings_about
from jobs.wording import listed, quoted
from steering.errors import InputError


def combine(sources: Sequence[Source], options: Options) -> Corpus:
    for source in sources:
        if not source.entries:
            raise _nothing_usable(source.name, [source])
    spellings = _spellings(sources)
    excluded = _excluded_labels(spellings, options.classes)

    rows_by_id: dict[str, Row] = {}
    places: dict[str, str] = {}
    for source in sources:
        for place, text, label, prompt, pair in _cleaned_entries(source, excluded, options):
            id_ = row_id(text, label, prompt)
            if prompt and not pair:
                pair = pair_id(prompt)
            if id_ in rows_by_id:
                source.skip("repeat", place, text)
                pair = max(pair, rows_by_id[id_].pair)  # so that the order of the rows does not matter
            rows_by_id[id_] = Row(id_, text, spellings[label][0], prompt, pair)
            if prompt:
                places.setdefault(id_, source.at(place))
    if not rows_by_id:
        raise _nothing_usable("The corpus", sources)
    rows = list(rows_by_id.values())

    notices: list[str] = []
    for source in sources:
        notices.extend(dict.fromkeys(source.notices))
    notices += _case_notices(names for label, names in spellings.items() if label not in excluded)
    notices += warnings_about(rows, sources, options)
    descriptions = [f"{source.name} ({', '.join(dict.fromkeys(source.facts))})" for source in sources]
    return Corpus(rows, descriptions, skip_lines(sources), notices, places)


def _cleaned_entries(source: Source, excluded: dict[str, str], options: Options) -> Iterator[SourceRow]:
    """Yield each usable text in its final form, with its label case-folded. The source counts those skipped."""
    for place, raw_text, spelling, prompt, pair in source.entries:
        label = spelling.casefold()
        answer = without_reasoning(raw_text)
        skip_reason = excluded.get(label) or _why_no_answer(answer, prompt)
        if skip_reason:
            source.skip(skip_reason, place, raw_text)
            continue
        if answer != raw_text:
            source.notices.append(f"{source.name}: reasoning, up to </think>, is taken off the texts.")
        texts = sentences_of(answer) if options.split_sentences else [answer]
        for text in texts:
            if max(len(text), len(prompt)) > limits.TEXT_CHARS:
                source.skip(f"over {limits.TEXT_CHARS:,} characters", place, text)
            else:
                yield SourceRow(place, normalised(text), label, prompt, pair)


def _why_no_answer(answer: str, prompt: str) -> str | None:
    if not answer:
        return "reasoning with no answer"
    return TEMPLATED if is_templated(answer) or is_templated(prompt) else None


def _spellings(sources: Sequence[Source]) -> dict[str, list[str]]:
    """Return each case-folded label's spellings, commonest first. Lower case wins a tie, whatever the row order."""
    counts = Counter(entry.label for source in sources for entry in source.entries)
    spellings: dict[str, list[str]] = {}
    for label in sorted(counts, key=lambda label: (counts[label], label), reverse=True):
        spellings.setdefault(label.casefold(), []).append(label)
    return spellings


def _case_notices(spellings: Iterable[list[str]]) -> list[str]:
    merges = []
    for commonest, *rarer in spellings:
        if rarer:
            merges.append(f"{' and '.join(map(quoted, rarer))} as {quoted(commonest)}")
    if not merges:
        return []
    return [f"Labels that differ only in case are one class: read {listed(merges, 5)}."]


def _excluded_labels(spellings: dict[str, list[str]], classes: str | None) -> dict[str, str]:
    """Return the case-folded labels to leave out, each with its reason."""
    excluded = {}
    for label in spellings:
        # A comma alone does not make two labels: "joy, anger" is two if "joy" is a label, but "Austen, Jane" is one.
        parts = re.split(r"\s*[,;|]\s*", label)
        if len(parts) > 1 and all(parts) and any(part in spellings for part in parts):
            excluded[label] = "several labels"
    if classes is None:
        return excluded

    chosen = {unicodedata.normalize("NFC", name).strip().casefold(): name for name in classes.split(",")}
    known = {label: quoted(names[0]) for label, names in spellings.items() if label not in excluded}
    for label, name in chosen.items():
        if label not in known:
            raise InputError(f"There is no class {quoted(name)}. Give --classes some of {listed(known.values(), 30)}.")
    return excluded | {label: "not in --classes" for label in known if label not in chosen}


def sentences_of(paragraphs: str) -> list[str]:
    """Split text into sentences, and join the lines of a sentence that was wrapped."""
    sentences = []
    for part in segment("en", paragraphs):  # the English rules also know the sentence marks of other scripts
        lines = [line.strip() for line in part.splitlines()]
        sentence = " ".join(line for line in lines if line)
        if sentence:
            sentences.append(sentence)
    return sentences


def _nothing_usable(name: str, sources: Sequence[Source]) -> InputError:
    skipped = skip_lines(sources)
    if skipped:
        return InputError(f"{name} has no usable row. Skipped {'; '.join(skipped)}. Check the columns and their cells.")
    return InputError(f"{name} has no rows: it is empty, or only a header. Add rows, or leave it out.")
