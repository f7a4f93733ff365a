"""A large run's style vectors come from its files' sums."""

from statistics import median

import pytest

from jobs import api
from jobs.run import vector_table
from jobs.run.vector_table import TableFile
from jobs.work import saving
from tests.jobs.runs import assert_is_mean_difference, rows


@pytest.fixture
def rows_read(monkeypatch):
    """Every file counts as large here."""
    monkeypatch.setattr(vector_table, "LARGE_BYTES", 1)
    monkeypatch.setattr(vector_table, "FEWEST_BYTES", 1)
    monkeypatch.setattr(vector_table, "FEWEST_ROWS_FOR_A_SUM", 1)
    monkeypatch.setattr(saving, "MOST_HELD_BYTES", 30_000)
    counts, read = [], TableFile.read
    monkeypatch.setattr(TableFile, "read", lambda *arguments: counts.append(len(found := read(*arguments))) or found)
    return counts


@pytest.fixture
def large(rows_read, model_dir, corpus_csv, tmp_path):
    """With few steps, so that some sentences are not kept."""
    flags = {"model": model_dir, "max_steps": 6, "max_loss": 8, "hold_out": 0, "out": tmp_path / "run"}
    api.train(corpus_csv, **flags)
    return api.activations(out=tmp_path / "run").path


def assert_all_are_mean_differences(run, limit):
    sentences = {row["id"]: row for row in rows(run)}
    kept = {key for key, row in sentences.items() if row["loss"] < limit}
    assert 0 < len(kept) < len(sentences)
    for method, table, ids in (
        ("trained", "sentences", kept),
        ("activation", "activations", sentences),
        ("activation-matched", "activations", kept),
    ):
        labelled = [(sentences[row["id"]]["label"], row["vector"]) for row in rows(run, table) if row["id"] in ids]
        assert_is_mean_difference(run, method, labelled)


def test_no_row_is_read_and_no_file_is_merged(large, rows_read):
    assert len(list(large.glob("sentences/*"))) > 1
    assert api.status(large).done == 96
    assert not rows_read
    assert_all_are_mean_differences(large, 8)


def test_a_new_filter_reads_rows_once(large, rows_read):
    limit = median(row["loss"] for row in rows(large) if row["loss"] < 8)
    api.aggregate(large, max_loss=limit)
    assert rows_read
    assert_all_are_mean_differences(large, limit)
    rows_read.clear()
    api.train(out=large)
    assert not rows_read


def test_a_retry_replaces_its_rows_in_the_sums(large):
    limit = api.train(out=large, max_steps=7).status.max_loss
    assert len(rows(large)) == 96
    assert_all_are_mean_differences(large, limit)


def test_a_second_comparison_reads_no_row(large, rows_read, brief):
    first = api.compare(large, **brief)
    rows_read.clear()
    again = api.run(out=large, no_refine=True, **brief).comparison
    assert not rows_read
    assert (again.probe, again.geometry) == (first.probe, first.geometry)


def test_damaged_sums_are_found_and_their_rows_made_again(large, caplog):
    victim = next(large.glob("sentences/*"))
    data = bytearray(victim.read_bytes())
    data[data.index(b'"sums":{') + 400] ^= 1
    victim.write_bytes(data)
    for path in large.glob("styles/*/*"):
        path.unlink()
    api.train(out=large)
    assert f"{victim} is torn" in caplog.text
    assert_all_are_mean_differences(large, 8)
