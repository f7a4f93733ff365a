"""Sources to one corpus: one spelling for each class, one form for each text, and each row once."""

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
    excluded = _excluded(spellings, options.classes)
    rows: dict[str, Row] = {}
    places: dict[str, str] = {}
    for source in sources:
        for place, text, label, prompt, pair in _texts(source, excluded, options):
            id_, pair = row_id(text, label, prompt), pair or (prompt and pair_id(prompt))
            if id_ in rows:
                source.skip("repeat", place, text)
                pair = max(pair, rows[id_].pair)  # whatever the rows' order
            rows[id_] = Row(id_, text, spellings[label][0], prompt, pair)
            if prompt:
                places.setdefault(id_, source.at(place))
    if not rows:
        raise _nothing_usable("The corpus", sources)
    kept = list(rows.values())
    notices = [notice for source in sources for notice in dict.fromkeys(source.notices)]
    notices += _case_notices(names for label, names in spellings.items() if label not in excluded)
    described = [f"{source.name} ({', '.join(dict.fromkeys(source.facts))})" for source in sources]
    return Corpus(kept, described, skip_lines(sources), notices + warnings_about(kept, sources, options), places)


def _texts(source: Source, excluded: dict[str, str], options: Options) -> Iterator[SourceRow]:
    """Each text in its final form, with its label case-folded."""
    for place, whole, spelling, prompt, pair in source.entries:
        label = spelling.casefold()
        answer = without_reasoning(whole)
        if reason := excluded.get(label) or _why_no_answer(answer, prompt):
            source.skip(reason, place, whole)
            continue
        if answer != whole:
            source.notices.append(f"{source.name}: reasoning, up to </think>, is taken off the texts.")
        for text in sentences_of(answer) if options.split_sentences else [answer]:
            if max(len(text), len(prompt)) > limits.TEXT_CHARS:
                source.skip(f"over {limits.TEXT_CHARS:,} characters", place, text)
            else:
                yield SourceRow(place, normalised(text), label, prompt, pair)


def _why_no_answer(answer: str, prompt: str) -> str | None:
    if not answer:
        return "reasoning with no answer"
    return TEMPLATED if is_templated(answer) or is_templated(prompt) else None


def _spellings(sources: Sequence[Source]) -> dict[str, list[str]]:
    """Each case-folded label's spellings, commonest first. A tie goes to lower case, whatever the row order."""
    counts = Counter(entry.label for source in sources for entry in source.entries)
    spellings: dict[str, list[str]] = {}
    for label in sorted(counts, key=lambda label: (counts[label], label), reverse=True):
        spellings.setdefault(label.casefold(), []).append(label)
    return spellings


def _case_notices(spellings: Iterable[list[str]]) -> list[str]:
    merged = [f"{' and '.join(map(quoted, rarer))} as {quoted(usual)}" for usual, *rarer in spellings if rarer]
    return [f"Labels that differ only in case are one class: read {listed(merged, 5)}."] if merged else []


def _excluded(spellings: dict[str, list[str]], classes: str | None) -> dict[str, str]:
    """The case-folded labels to leave out, each with its reason."""
    # A comma alone does not make two labels: "joy, anger" is two beside "joy", and "Austen, Jane" is one.
    excluded = {
        label: "several labels"
        for label in spellings
        if len(parts := re.split(r"\s*[,;|]\s*", label)) > 1 and all(parts) and not spellings.keys().isdisjoint(parts)
    }
    if classes is None:
        return excluded
    chosen = {unicodedata.normalize("NFC", name).strip().casefold(): name for name in classes.split(",")}
    known = {label: quoted(names[0]) for label, names in spellings.items() if label not in excluded}
    for label, name in chosen.items():
        if label not in known:
            raise InputError(f"There is no class {quoted(name)}. Give --classes some of {listed(known.values(), 30)}.")
    return excluded | {label: "not in --classes" for label in known if label not in chosen}


def sentences_of(paragraphs: str) -> list[str]:
    # English rules, which also know the sentence marks of other scripts. A wrapped line is joined up.
    sentences = (" ".join(filter(None, map(str.strip, part.splitlines()))) for part in segment("en", paragraphs))
    return [sentence for sentence in sentences if sentence]


def _nothing_usable(name: str, sources: Sequence[Source]) -> InputError:
    if skipped := skip_lines(sources):
        return InputError(f"{name} has no usable row. Skipped {'; '.join(skipped)}. Check the columns and their cells.")
    return InputError(f"{name} has no rows: it is empty, or only a header. Add rows, or leave it out.")
