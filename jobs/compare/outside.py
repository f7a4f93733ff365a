"""Checking vectors from anywhere, with no run: `stylevec compare --vector LABEL=FILE --out DIR`."""

import logging
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from jobs.compare.cache import ComparisonCache
from jobs.compare.candidates import Model, file_candidate, other_vectors
from jobs.compare.comparison import Comparison
from jobs.compare.contest import Contest, StyleSources
from jobs.compare.held_out import JudgeRows
from jobs.compare.protocol import Classes, check_files, parse_class_values, protocol_for
from jobs.compare.report import write_report
from jobs.corpus import Options, read_corpus, select
from jobs.corpus.corpus import rows_for_judges
from jobs.run import manifest
from jobs.run.folder import COMPARISON_CACHE, folded, neutral_label
from jobs.run.model import fingerprint_of, load_model
from jobs.settings import CompareSettings
from jobs.wording import listed, printable
from steering.errors import InputError
from steering.model.dtype_names import dtype_name
from steering.style import StyleVector
from steering.vector_files import local_file

log = logging.getLogger(__name__)


def compare_files(settings: CompareSettings) -> Comparison:
    """Compare the vectors of --vector, and write the results and the report. The vectors' files are only read."""
    folder = settings.folder
    _require_replaceable(folder)
    check_files(settings)
    examples = _examples(settings)
    known = _classes(settings.vector, list(examples))
    labelled_files = parse_class_values("--vector", settings.vector, known, list(known.values()))
    steered = sorted({label for label, _ in labelled_files})
    requests = _requests(settings, known, examples)
    labels = sorted({*examples, *requests})
    protocol = protocol_for(settings, Classes(known, labels, steered))
    vectorless = set(protocol.toward) - set(steered)
    if vectorless:
        raise InputError(printable(f"--toward names {listed(sorted(vectorless))}, for which there is no --vector."))

    model = _model(settings, [file for _, file in labelled_files])
    compared_files = [(label, file) for label, file in labelled_files if label in protocol.toward]
    by_method = other_vectors(compared_files, model, settings)
    lm = load_model(settings, model.name, model.revision, settings.dtype)
    candidates = [file_candidate(name, files, lm) for name, files in by_method.items()]
    cache = ComparisonCache(folder, f"{fingerprint_of(*model)} {dtype_name(lm.model.dtype)}")
    sources = StyleSources(JudgeRows(examples), requests)
    contest = Contest(lm, candidates, protocol, settings, sources, cache)

    cache.merge()  # a folder that cannot be written fails here, before the long work
    comparison, _ = contest.compare(model.revision)
    cache.merge()
    comparison.save(folder)
    write_report(folder, comparison, None)
    for note in comparison.notes:
        log.warning("%s", note)
    return comparison


def _require_replaceable(folder: Path) -> None:
    """Refuse a folder unless it is new, empty, or the output of an earlier comparison of files."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"--out {folder} is a file. Name a new or empty folder.")
    if (folder / manifest.NAME).exists():
        raise InputError(f"--out {folder} is a run. Name a new folder, or leave out --out and name it as RUN.")
    if any(folder.glob("[!.]*")) and not (folder / COMPARISON_CACHE).exists():
        raise InputError(f"--out {folder} holds other files. Name a new or empty folder.")


def _examples(settings: CompareSettings) -> dict[str, list[str]]:
    """Return the texts of --examples, by label."""
    if not settings.examples:
        return {}
    texts = defaultdict(list)
    corpus = read_corpus(settings.examples, Options())
    for row in select(corpus.rows, seed=0, limit=None, max_chars=None):
        texts[row.label].append(row.text)
    return {label: members[: rows_for_judges(len(texts))] for label, members in texts.items()}


def _classes(vectors: Sequence[str], example_labels: Sequence[str]) -> dict[str, str]:
    """Return the labels by their folded names. Only a label of the examples may contain an equals sign."""
    known = {folded(label): label for label in example_labels}
    for assignment in vectors:
        if not any(folded(assignment).startswith(f"{name}=") for name in known):
            label = unicodedata.normalize("NFC", assignment.partition("=")[0]).strip()
            known.setdefault(folded(label), label)
    return known


def _requests(settings: CompareSettings, known: dict[str, str], examples: dict[str, list[str]]) -> dict[str, str]:
    """Return the request that shows each class with no examples, and an empty one for the model's plain answers."""
    labels = list(known.values())
    asked = dict(parse_class_values("--ask", settings.ask, known, labels))
    undefined = [label for label in labels if label not in examples and label not in asked]
    if undefined:
        raise InputError(
            f"Nothing says what the style {printable(listed(undefined))} is. "
            'Give --ask "LABEL=TEXT", or --examples with rows of that label.'
        )
    requests = {label: asked[label] for label in labels if label not in examples}
    if requests or len(labels) == 1:
        requests[neutral_label(labels)] = ""
    return requests


def _model(settings: CompareSettings, files: Sequence[str]) -> Model:
    if settings.model:
        return Model(settings.model, None)
    styles = [StyleVector.load(local_file(file)) for file in files]
    named = {Model(style.model, style.revision) for style in styles if style.model}
    if len(named) != 1:
        raise InputError("The vectors do not name one model that they are for. Name it with --model.")
    return named.pop()
