"""The style vectors that a comparison sets side by side.

They are the run's own, the `contrast` baseline's, and those of `--against` and `--vector`, which are only read.
"""

import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from jobs.compare.comparison import Cost
from jobs.run.folder import Run, rows_with_ids
from jobs.run.methods import METHODS, REFINED, TRAINED, Method, StoredVectors, methods_of
from jobs.run.model import require_present
from jobs.run.style_files import style_path
from jobs.run.styles import read_styles, refined_styles, refinings
from jobs.settings import DeviceSettings
from jobs.settings.groups import BASELINES
from steering.errors import InputError
from steering.evaluation.baselines import CONTRAST, contrast_vectors
from steering.evaluation.evaluate import MethodVectors
from steering.model.architecture import depth, width
from steering.model.language_model import LanguageModel
from steering.model.loading import load_config
from steering.model.start import residual_rms
from steering.style import StyleVector, residual_share
from steering.vector_files import local_file

Files = dict[str, tuple[Path, StyleVector]]  # by label


class Model(NamedTuple):
    name: str
    revision: str | None


@dataclass(frozen=True)
class Candidate:
    name: str
    run: Run | None  # None for vectors from files
    styles: dict[str, StyleVector]  # by label. A class with too few kept sentences has none
    method: Method | None  # None for vectors that do not come from the run's sentences
    cost: Cost | None = None  # of making the vectors, if they have no `method`
    files: Mapping[str, Path] | None = None  # by label, for vectors from outside the compared run

    @property
    def is_from_this_run(self) -> bool:
        return self.files is None

    @cached_property
    def stored(self) -> StoredVectors:
        assert self.method and self.run
        stored = self.method.stored(self.run)
        return replace(stored, rows=rows_with_ids(stored.rows, stored.table.refresh()))

    @cached_property
    def key(self) -> str:
        """Return the cache key for results that depend only on the stored vectors."""
        assert self.run
        return f"{self.name} {self.run.manifest.id} {self.stored.digest()}"

    def method_vectors(self) -> MethodVectors:
        """Return the vectors as `evaluate` takes them.

        Only the compared run's vectors may be favoured, and their paths are relative to its folder.
        """
        paths = self.files or {label: style_path(Path(), self.name, label) for label in self.styles}
        files = {label: path.as_posix() for label, path in paths.items()}
        return MethodVectors(self.name, self.styles, files, may_be_favoured=self.is_from_this_run)


def stored_candidates(run: Run, others: Mapping[str, Run], labels: Sequence[str]) -> list[Candidate]:
    """Return the vectors that the run has stored, and the trained vectors of the `others`."""

    def styles_of(owner: Run, method: Method) -> dict[str, StyleVector]:
        styles = read_styles(owner.path, method.name).get(method.name, {})
        return {label: style for label, style in styles.items() if label in labels}

    candidates = [Candidate(method.name, run, styles_of(run, method), method) for method in methods_of(run)]

    refined = {label: style for label, style in refined_styles(run).items() if label in labels}
    if refined:
        records = [record for label, record in refinings(run).items() if label in refined]
        tokens = sum(record.tokens for record in records)
        seconds = sum(record.seconds for record in records)
        cost = Cost(REFINED.name, tokens=tokens, seconds=seconds)
        candidates.append(Candidate(REFINED.name, run, refined, method=None, cost=cost))

    for name, other in others.items():
        styles = styles_of(other, TRAINED)
        files = {label: style_path(other.path.resolve(), TRAINED.name, label) for label in styles}
        candidates.append(Candidate(name, other, styles, TRAINED, files=files))
    return candidates


def file_candidate(name: str, files: Files, lm: LanguageModel) -> Candidate:
    styles = {}
    for label, (_, style) in files.items():
        share = residual_share(style, residual_rms(lm, style.layers))
        styles[label] = replace(style, label=label, residual_share=share)
    paths = {label: path for label, (path, _) in files.items()}
    return Candidate(name, run=None, styles=styles, method=None, cost=Cost(name), files=paths)


def contrast_candidate(run: Run, lm: LanguageModel, texts: dict[str, str], labels: Sequence[str]) -> Candidate:
    manifest = run.manifest
    began = time.monotonic()
    contrasts = contrast_vectors(lm, texts, manifest.layers, manifest.start_ids)
    styles = {}
    for label in labels:
        style = contrasts[label]
        share = residual_share(style, manifest.residual_rms)
        styles[label] = replace(
            style,
            model=manifest.model,
            revision=manifest.revision,
            residual_share=share,
            run=manifest.id,
            complete=True,
            pooling="last",
        )
    tokens = sum(map(len, lm.encode(list(texts.values()))))
    cost = Cost(CONTRAST, len(texts), tokens, time.monotonic() - began)
    return Candidate(CONTRAST, run, styles, method=None, cost=cost)


def other_runs(run: Run, paths: Sequence[Path], labels: Sequence[str]) -> dict[str, Run]:
    """Return the runs of `--against`, by the name of the method that each adds."""
    folders = [path.resolve() for path in paths]
    others = {}
    for path, folder in zip(paths, folders, strict=True):
        other = Run.open(path)
        if not other.manifest.has_model_of(run.manifest):
            raise InputError(
                f"{path} is a run on {other.manifest.model}, and its vectors cannot steer {run.manifest.model}. "
                "Name a run on the same model with --against."
            )
        trained = read_styles(path).get(TRAINED.name, {})
        if not any(label in trained for label in labels):
            raise InputError(
                f"{path} has no trained style vector for any of this run's classes. "
                "Name a finished `stylevec train` on the same classes with --against."
            )
        others[f"{TRAINED.name}@{_shortest_name(folder, folders)}"] = other
    return others


def model_of(run: Run) -> Model:
    require_present(run.manifest)
    return Model(run.manifest.model, run.manifest.revision)


def other_vectors(
    labelled_files: Sequence[tuple[str, str]], model: Model, settings: DeviceSettings
) -> dict[str, Files]:
    """Return the vectors of `--vector`, by the name of their method."""
    files = list(dict.fromkeys((label, local_file(file).absolute()) for label, file in labelled_files))
    methods = defaultdict[str, Files](dict)
    for label, path in files:
        style = StyleVector.load(path)
        _require_fit(path, style, model, settings)
        paths_of_class = [other_path for other_label, other_path in files if other_label == label]
        methods[_method_name(path, paths_of_class)][label] = (path, style)
    return dict(methods)


def _method_name(path: Path, paths_of_class: Sequence[Path]) -> str:
    """Name a method after its file, with more of the path if the file's name is ambiguous or reserved."""
    namesakes = [other for other in paths_of_class if other.stem == path.stem]
    if len(namesakes) > 1:
        return _shortest_name(path, namesakes)
    is_reserved = path.stem in (*METHODS, *BASELINES) or path.stem.startswith("trained@")
    return f"{path.parent.name}/{path.name}" if is_reserved else path.stem


def _shortest_name(path: Path, paths: Sequence[Path]) -> str:
    """Return the shortest end of the path that tells it from the other paths, since the name goes into the report."""
    count = 1
    while any(other != path and other.parts[-count:] == path.parts[-count:] for other in paths):
        count += 1
    return "/".join(path.parts[-count:])


def _require_fit(path: Path, style: StyleVector, model: Model, settings: DeviceSettings) -> None:
    style.scaled(1)  # raises if the vector has a NaN
    config = load_config(model.name, revision=model.revision, trust_remote_code=settings.trust_remote_code)
    size = style.vector.shape[1]
    first = min(style.layers)
    last = max(style.layers)
    if size != width(config) or last >= depth(config) or first < 0:
        raise InputError(
            f"{path} (width {size}, layers {first} to {last}) does not fit {model.name} "
            f"(width {width(config)}, layers 0 to {depth(config) - 1}). Name a vector that was made for this model."
        )
