from dataclasses import replace

import pyarrow as pa
import pytest
import torch

from jobs.compare.cache import ComparisonCache
from jobs.compare.candidates import Candidate
from jobs.compare.diagnostics import STORED_SENTENCES, geometry, probe_run
from jobs.run.folder import Run
from jobs.run.methods import Method
from jobs.run.vector_table import VectorTable, vector_column
from jobs.settings import SentenceStage
from steering import StyleVector

ROWS, WIDTH = 20_000, 256


def test_a_probe_takes_a_sample_while_the_halves_take_every_row(run, lm):
    folder = Run.open(run)
    folder.manifest = replace(folder.manifest, layers=[4])
    ids, labels = [f"{row:032x}" for row in range(ROWS)], ["a", "b"] * (ROWS // 2)
    vectors = torch.randn(ROWS, 1, WIDTH, generator=torch.Generator().manual_seed(0))
    vectors[::2] += 0.02  # a difference of norm 0.32, where each half's noise has the same
    folder.sentences = VectorTable(run / "many", folder.identity)
    folder.sentences.add([pa.table({"id": ids, "vector": vector_column(vectors.numpy())})], {})
    rows = pa.table({"id": ids, "text": ids, "label": labels})
    style = StyleVector(label="a", method="many", model="", layers=(4,), vector=vectors[0], count=ROWS // 2)
    method = Candidate("many", folder, {"a": style}, Method("many", (SentenceStage.TRAINING,), lambda _: rows))

    [probe, *_] = probe_run(folder, [method], ["a", "b"], lm, ComparisonCache.of_run(folder)).probe
    [vector] = geometry([method], ComparisonCache.of_run(folder)).vectors

    assert probe.sentences == STORED_SENTENCES
    assert vector.halves_cosine == pytest.approx(0.5, abs=0.12)
