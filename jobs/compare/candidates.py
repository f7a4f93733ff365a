"""The methods that a comparison sets against each other: their style vectors, and the sentences behind them."""

from dataclasses import dataclass, replace
from pathlib import Path

import pyarrow as pa

from jobs.compare.protocol import Protocol
from jobs.run.folder import Run
from jobs.run.parts import Parts
from jobs.run.styles import read_styles, residual_share, style_path
from steering.evaluation.baselines import CONTRAST, contrast_vectors
from steering.model.language_model import LanguageModel
from steering.style import StyleVector, as_metadata

TRAINED, MATCHED, ACTIVATION = "trained", "activation-matched", "activation"


@dataclass(frozen=True)
class Candidate:
    name: str
    run: Run
    styles: dict[str, StyleVector]  # by label; too few kept sentences leave none
    rows: pa.Table  # the sentences that it averages, in sample order
    parts: Parts | None  # where their vectors are

    def path(self, label: str) -> Path:
        return style_path(self.run.path, self.styles[label].method, label)


def stored_methods(run: Run, protocol: Protocol) -> list[Candidate]:
    styles, methods = read_styles(run.path), []
    kept = _kept(run)
    if run.manifest.max_loss:
        methods.append(Candidate(TRAINED, run, styles.get(TRAINED, {}), kept, run.sentences))
    if run.manifest.pooling:
        recorded = run.recorded_ids()
        for name, rows in ((ACTIVATION, run.activation_selection), (MATCHED, kept)):
            if name == ACTIVATION or run.manifest.max_loss:
                methods.append(Candidate(name, run, styles.get(name, {}), _among(rows, recorded), run.activations))
    for name, other in protocol.others.items():
        shared = {label: style for label, style in read_styles(other.path)[TRAINED].items() if label in protocol.labels}
        methods.append(Candidate(name, other, shared, _kept(other), other.sentences))
    return methods


def contrast_method(run: Run, lm: LanguageModel, texts: dict[str, str]) -> Candidate:
    manifest = run.manifest
    styles = contrast_vectors(lm, texts, manifest.layers, manifest.start_ids)
    for label, style in styles.items():
        share = residual_share(run, style)
        facts = as_metadata(complete=True, revision=manifest.revision, residual_share=share, pooling="last")
        styles[label] = replace(style, model=manifest.model, metadata={**style.metadata, **facts})
    return Candidate(CONTRAST, run, styles, run.corpus.slice(0, 0), None)


def loss_limit(run: Run) -> float | None:
    """The filter behind the present style vectors, which `aggregate` may have changed."""
    style = next(iter(read_styles(run.path).get(TRAINED, {}).values()), None)
    return float(style.metadata["max_loss"]) if style else run.manifest.max_loss


def _kept(run: Run) -> pa.Table:
    limit = loss_limit(run) or 0
    return _among(run.selection, {key for key, outcome in run.sentences.refresh().items() if outcome.loss < limit})


def _among(rows: pa.Table, ids: set[str]) -> pa.Table:
    return rows.filter(pa.array([key in ids for key in rows["id"].to_numpy()], pa.bool_()))
