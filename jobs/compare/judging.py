"""A run's judges, fitted and tested as far as possible on corpus rows that no vector has seen."""

from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc
import torch

from jobs.report.comparison import JudgeAccuracy, Protocol
from jobs.run.folder import Run
from steering.evaluation.encoders import Reader
from steering.evaluation.judges import EMBEDDING, FITTED, Judge, embedding_judge, ngram_judge, pretrained_judge

EXAMPLES = 2500
FEWEST_OF_A_CLASS = 100  # a class with fewer outside the run is made up to this from the run's own
HELD_OUT_ONE_IN = 5


def load_judges(
    run: Run, protocol: Protocol, names: Sequence[str], embed: Reader, device: torch.device
) -> tuple[list[Judge], list[JudgeAccuracy]]:
    fitted: list[tuple[str, str]] = []
    held_out: list[tuple[str, str]] = []
    is_used, borrowed = pc.field("id").isin(run.recording_selection["id"].combine_chunks()), 0
    # Only rows that pass --max-chars are reworded, and with the others a judge would learn to tell lengths apart.
    rows = run.available if run.manifest.neutral_rows else run.corpus
    outside, inside = rows.filter(~is_used), run.recording_selection
    for label in protocol.labels:
        texts = _texts(outside, label)[: max(EXAMPLES // len(protocol.labels), FEWEST_OF_A_CLASS)].to_pylist()
        own = _texts(inside, label)[::-1][: max(0, FEWEST_OF_A_CLASS - len(texts))].to_pylist()  # the trained come last
        borrowed += len(own)
        for place, text in enumerate(texts + own, start=1):
            (fitted if place % HELD_OUT_ONE_IN else held_out).append((text, label))

    def judge(name: str) -> Judge:
        if name in FITTED:
            return embedding_judge(embed, fitted) if name == EMBEDDING else ngram_judge(fitted)
        return pretrained_judge(name, protocol.labels, protocol.judge_labels, device)

    judges = [judge(name) for name in dict.fromkeys(names)]
    return judges, [
        JudgeAccuracy(own.name, own.accuracy(held_out), len(held_out), len(fitted) * (own.name in FITTED), borrowed)
        for own in judges
    ]


def _texts(rows: pa.Table, label: str) -> pa.ChunkedArray:
    return rows.filter(pc.field("label") == label)["text"]
