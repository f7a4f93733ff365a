"""Looking into a run while workers write it, and holding it against an unbroken one."""

import json
from contextlib import suppress

import pyarrow.parquet as pq
import torch
from safetensors import safe_open

from jobs import api
from steering import StyleVector
from tests.jobs.compare.conftest import read_answers, read_json
from tests.jobs.runs import rows, styles


def ids(run, table="sentences"):
    found = []
    for path in run.glob(f"{table}/*.parquet"):
        with suppress(FileNotFoundError), path.open("rb") as file:  # a live worker may be merging
            found += pq.ParquetFile(file).read(["id"])["id"].to_pylist()
    return sorted(found)


def states(run):
    """For each worker that has saved its optimiser state, the step count by id."""
    found = []
    for path in run.glob("state/*.safetensors"):
        with suppress(FileNotFoundError), safe_open(path, "numpy") as file:
            found.append(json.loads(file.metadata()["steps"]))
    return found


def style(run, method="trained", label="positive"):
    return StyleVector.load(run / "styles" / method / f"{label}.safetensors")


def assert_same(run, reference, table="sentences", methods=("trained",)):
    """The run is finished, with each of the reference's ids once, and its vectors."""
    assert ids(run, table) == ids(reference, table) != []
    own, expected = ({row["id"]: row["vector"] for row in rows(folder, table)} for folder in (run, reference))
    pairs = (torch.tensor([vectors[key] for key in own]) for vectors in (own, expected))
    assert torch.cosine_similarity(*pairs, dim=-1).min() >= 0.995
    assert len(list((run / table).glob("*.parquet"))) == 1
    assert not states(run)
    for method in methods:
        for label in ("negative", "positive"):
            mine, theirs = style(run, method, label), style(reference, method, label)
            assert mine.metadata["complete"] == "true"
            assert mine.metadata["count"] == theirs.metadata["count"]
            assert torch.cosine_similarity(mine.vector, theirs.vector, dim=-1).min() >= 0.995


def assert_same_activations(run, reference, methods=("activation",)):
    assert_same(run, reference, "activations", methods)


def assert_same_results(run, other):
    for label, (vector, _) in styles(other, "refined").items():
        assert torch.cosine_similarity(styles(run, "refined")[label][0], vector).min() >= 0.995
    assert [row["answer"] for row in read_answers(run)] == [row["answer"] for row in read_answers(other)]
    assert read_json(run)["verdicts"] == read_json(other)["verdicts"]
    assert api.status(run).finished
