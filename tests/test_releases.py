"""What each release stored opens whole, and its half-done runs finish.

Each folder in fixtures/releases was written by the commit of its name, with the tiny model beside it in /models/tiny:

    finished      stylevec run JOB COMPARING, with --refine where there was one, less the report and its CSV files
    stopped       stylevec train JOB, stopped by TERM
    results.csv   stylevec results, as that commit printed it, or 1ecc69a for b8c3723
"""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from jobs import api
from jobs.run import upgrade
from jobs.run.checkpoints import refining_checkpoint
from jobs.run.folder import Run
from jobs.run.ledger import Ledger
from jobs.run.style_files import style_path
from jobs.run.styles import refinings
from steering import StyleVector
from tests.jobs.cluster.runs import states
from tests.jobs.runs import contents, manifest, rows, styles

RELEASES = Path(__file__).with_name("fixtures") / "releases"
MODEL = RELEASES / "model"
JOB = ["data.csv", "--device", "cpu", "--layers", "0,1", "--limit", 10, "--max-chars", 30, "--max-steps", 12]
JOB += ["--max-loss", 12, "--model", MODEL]
COMPARING = ["--embedding-model", MODEL, "--prompts", "subjective.txt", "--strengths", 1, "--max-new-tokens", 2]


@pytest.fixture(params=["b8c3723", "1ecc69a", "8ef4c8f"])
def release(request, tmp_path, monkeypatch):
    """The release's own folder. The test works in a copy of it."""
    shutil.copytree(RELEASES / request.param, tmp_path, dirs_exist_ok=True)
    for name in ("data.csv", "subjective.txt"):
        shutil.copy(RELEASES / name, tmp_path)
    monkeypatch.chdir(tmp_path)
    return RELEASES / request.param


def assert_same_styles(run, stored, method):
    found, expected = styles(run, method), styles(stored, method)
    assert found.keys() == expected.keys() == {"positive", "negative"}
    for label, (vector, metadata) in expected.items():
        torch.testing.assert_close(found[label][0], vector, atol=1e-3 * vector.abs().max(), rtol=0)
        assert [found[label][1][key] for key in ("count", "complete")] == [metadata["count"], "true"]


def test_its_runs_open_with_their_counts_and_scores_and_are_not_changed(release, stylevec, tmp_path):
    before = contents(tmp_path)
    assert stylevec("results", ".").out == (release / "results.csv").read_text()
    status = api.status("finished")
    assert (status.total, status.done, status.activations.done) == (10, 10, 10)
    assert status.kept == sum(row["loss"] < 12 for row in rows(release / "finished"))
    assert contents(tmp_path) == before


def test_its_style_vectors_open_with_all_their_facts(release):
    for method in (folder.name for folder in release.glob("finished/styles/*")):
        for label, (vector, metadata) in styles(release / "finished", method).items():
            style = StyleVector.load(release / f"finished/styles/{method}/{label}.safetensors")
            names = {"format": "1", "method": style.method, "label": style.label}
            facts = {key: value for key, value in metadata.items() if key not in ("model", "model_key", "checksum")}
            assert torch.equal(style.vector, vector) and style.metadata | names == facts
            assert style.model == "/models/tiny"
            assert style.extra.keys() <= {"text"}


def test_its_stored_rows_give_its_style_vectors_again(release, stylevec):
    shutil.rmtree("finished/styles")
    stylevec("aggregate", "finished")
    for method in ("trained", "activation", "activation-matched"):
        assert_same_styles(Path("finished"), release / "finished", method)


def test_the_same_command_finishes_its_stopped_run_as_the_release_itself_did(release, stylevec):
    run = Path("stopped")
    assert states(run) and 0 < len(rows(run)) < 10

    stylevec("train", *JOB, "--out", run)

    found, expected = ({row["id"]: row["steps"] for row in rows(own)} for own in (run, release / "finished"))
    assert found == expected and all(row in rows(run) for row in rows(release / "stopped"))
    assert_same_styles(run, release / "finished", "trained")
    assert manifest(run)["recipe_version"] == manifest(release / "stopped")["recipe_version"]


def test_its_finished_run_is_exported_extended_and_compared_again(release, stylevec):
    exporting = ["--label", "positive", "--model", MODEL, "--strength", 1, "--checkpoint", "steered"]
    assert "No comparison favours" not in stylevec("export", "finished", *exporting).err

    said = stylevec("run", "--out", "finished", "--model", MODEL, "--limit", 12, *COMPARING).err

    assert "damaged" not in said and not Path("finished/torn").exists()
    assert len(rows(Path("finished"))) == 12
    assert all(row in rows(Path("finished")) for row in rows(release / "finished"))
    assert set(api.results("finished")["status"]) == {"finished"}


def test_a_half_refined_class_keeps_a_label_that_is_no_file_name(tmp_path):
    label = "warm/cold"
    style = StyleVector(label=label, method="trained", model="any", layers=(1,), vector=torch.ones(1, 4))
    style.save(style_path(tmp_path, "trained", label))
    checkpoint = refining_checkpoint(tmp_path, label)
    checkpoint.parent.mkdir()
    checkpoint.touch()
    assert upgrade.ledger(tmp_path, "refining") == ([{"unit": label}], [])


@pytest.mark.parametrize("release", ["8ef4c8f"], indirect=True)
def test_a_refined_vector_keeps_its_request_when_its_model_moves(release, stylevec):
    path = "finished/styles/refined/positive.safetensors"
    metadata = styles(Path("finished"), "refined")["positive"][1] | {"request": "Be glad."}
    del metadata["checksum"]
    save_file(load_file(path), path, metadata)

    stylevec("train", "--out", "finished", "--model", MODEL, "--limit", 11)

    run = Run.open(Path("finished"))
    assert "request" not in styles(run.path, "refined")["positive"][1]
    assert refinings(run)["positive"].request == "Be glad."
    assert Ledger.read(run, "refining").asked["positive"].flags["ask"] == ["positive= Be glad."]
