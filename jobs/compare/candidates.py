"""What a comparison sets side by side: each method's style vectors, and the sentences behind them."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from jobs.report.comparison import Cost
from jobs.run.folder import Run, among
from jobs.run.methods import TRAINED, Method, Stored, methods_of
from jobs.run.styles import read_styles, residual_share, style_path
from steering.evaluation.baselines import CONTRAST, contrast_vectors
from steering.evaluation.evaluate import Entry
from steering.model.language_model import LanguageModel
from steering.style import StyleVector, as_metadata


@dataclass(frozen=True)
class Candidate:
    name: str
    run: Run
    styles: dict[str, StyleVector]  # by label; too few kept sentences leave none
    method: Method | None  # None for vectors that do not come from the run's sentences
    cost: Cost | None = None  # of making those

    @cached_property
    def stored(self) -> Stored:
        assert self.method
        stored = self.method.stored(self.run)
        return replace(stored, rows=among(stored.rows, stored.parts.refresh()))

    @cached_property
    def key(self) -> str:
        """For results that depend only on the stored vectors."""
        return f"{self.name} {self.run.manifest.id} {self.stored.digest()}"

    def entry(self, compared: Run) -> Entry:
        """Only the compared run's own vectors may be favoured, and their files are named from its folder."""
        is_own = self.run is compared
        folder = Path() if is_own else self.run.path.resolve()
        files = {label: style_path(folder, style.method, label).as_posix() for label, style in self.styles.items()}
        return Entry(self.name, self.styles, files, may_be_favoured=is_own)


def stored_candidates(run: Run, others: Mapping[str, Run], labels: Sequence[str]) -> list[Candidate]:
    styles = read_styles(run.path)
    candidates = [Candidate(method.name, run, styles.get(method.name, {}), method) for method in methods_of(run)]
    for name, other in others.items():
        shared = {label: style for label, style in read_styles(other.path)[TRAINED.name].items() if label in labels}
        candidates.append(Candidate(name, other, shared, TRAINED))
    return candidates


def contrast_candidate(run: Run, lm: LanguageModel, texts: dict[str, str]) -> Candidate:
    manifest, began = run.manifest, time.monotonic()
    styles = contrast_vectors(lm, texts, manifest.layers, manifest.start_ids)
    for label, style in styles.items():
        share = residual_share(run, style)
        facts = as_metadata(complete=True, revision=manifest.revision, residual_share=share, pooling="last")
        styles[label] = replace(style, model=manifest.model, metadata={**style.metadata, **facts})
    tokens = sum(map(len, lm.encode(list(texts.values()))))
    return Candidate(CONTRAST, run, styles, None, Cost(CONTRAST, len(texts), tokens, time.monotonic() - began))
