"""A run takes only its own rows, its own model and its own corpus."""

import json
import random
import shutil

import pytest
import safetensors.torch

from jobs.run import corpus_file
from jobs.run.manifest import Manifest
from jobs.work.saving import Progress
from steering import StyleVector
from steering.model.fingerprint import model_fingerprint
from tests.jobs.runs import assert_is_mean_difference, contents, manifest, rows
from tests.test_releases import RELEASES
from tests.tiny import save, tiny_lm


@pytest.fixture
def model(model_dir, tmp_path):
    return shutil.copytree(model_dir, tmp_path / "model")


@pytest.fixture(params=["with a fingerprint", "without one"])
def run(request, model, corpus_csv, stylevec, tmp_path):
    stylevec("train", corpus_csv, "--model", model, "--limit", 6, "--out", run := tmp_path / "run")
    if request.param == "without one":
        (run / "run.json").write_text(json.dumps({**manifest(run), "model_fingerprint": None}))
    return run


def tune_one_tensor(model):
    weights = safetensors.torch.load_file(model / "model.safetensors")
    weights["model.layers.2.mlp.down_proj.weight"] = 1.1 * weights["model.layers.2.mlp.down_proj.weight"]
    safetensors.torch.save_file({name: own.clone() for name, own in weights.items()}, model / "new", {"format": "pt"})
    (model / "new").replace(model / "model.safetensors")


def swap_tokens(model):
    tokenizer = json.loads((model / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    plain = list(vocabulary)[10:]
    vocabulary.update(zip(plain, [vocabulary[token] for token in reversed(plain)], strict=True))
    (model / "tokenizer.json").write_text(json.dumps(tokenizer))


def narrow(model):
    shutil.rmtree(model)
    save(tiny_lm(hidden_size=64), model)


@pytest.mark.parametrize("change", [tune_one_tensor, swap_tokens, narrow])
def test_a_changed_model_is_refused_before_anything_is_written(change, model, run, stylevec, model_dir):
    change(model)
    before = contents(run)
    for words in (
        ["train", "--limit", 8, "--out"],
        ["activations", "--out"],
        ["compare", "--embedding-model", model_dir],
    ):
        assert "has changed" in stylevec(*words, run, status=2).err
    assert contents(run) == before


def test_a_moved_model_can_be_named(model, run, stylevec, briefly):
    moved = model.rename(model.with_name("moved"))
    assert "Name its new folder with --model" in stylevec("train", "--out", run, "--limit", 8, status=2).err
    stylevec("compare", run, "--model", moved, *briefly)
    stylevec("train", "--out", run, "--limit", 8, "--model", moved)
    stylevec("activations", "--out", run)
    assert len(rows(run)) == 8
    assert manifest(run)["model"] == StyleVector.load(run / "styles/trained/positive.safetensors").model == str(moved)


def test_another_model_cannot_pass_for_a_moved_one(model, run, stylevec):
    tune_one_tensor(other := model.rename(model.with_name("other")))
    before = contents(run)
    error = stylevec("train", "--out", run, "--model", other, status=2).err
    assert "same weights and tokenizer" in error or "has changed" in error
    assert contents(run) == before


def test_a_fingerprint_does_not_depend_on_how_the_weights_are_sharded(model, tmp_path):
    lm = tiny_lm()
    lm.model.save_pretrained(tmp_path / "sharded", max_shard_size="1MB")
    lm.tokenizer.save_pretrained(tmp_path / "sharded")
    assert model_fingerprint(str(tmp_path / "sharded")) == model_fingerprint(str(model)) is not None


def test_another_runs_files_are_set_aside(small_run, model_dir, corpus_csv, stylevec, tmp_path):
    other = tmp_path / "other"
    stylevec("train", corpus_csv, "--model", model_dir, "--limit", 30, "--layers", "0,1,2", "--out", other)
    own = {row["id"]: row for row in rows(small_run)}
    shutil.copytree(other / "sentences", small_run / "sentences", dirs_exist_ok=True)

    assert "belongs to another run" in stylevec("train", "--out", small_run, "--limit", 30).err
    after = {row["id"]: row for row in rows(small_run)}
    assert len(after) == 30 and own.items() <= after.items()
    assert not [row for row in rows(other) if row in after.values()]
    assert_is_mean_difference(small_run, "trained", [(row["label"], row["vector"]) for row in after.values()])


@pytest.mark.parametrize("is_replaced", [True, False])
def test_a_job_whose_run_was_removed_stops_and_writes_nothing(
    is_replaced, small_run, model_dir, corpus_csv, stylevec, tmp_path, monkeypatch
):
    out, advance, new = tmp_path / "out", Progress.advance, contents(small_run)

    def replacing(*arguments):
        advance(*arguments)
        monkeypatch.setattr(Progress, "advance", advance)
        shutil.rmtree(out)
        if is_replaced:
            shutil.copytree(small_run, out)

    monkeypatch.setattr(Progress, "advance", replacing)
    words = ["train", corpus_csv, "--model", model_dir, "--layers", "0,1,2", "--limit", 8, "--out", out]
    assert "removed or replaced" in stylevec(*words, status=2).err
    assert sorted(contents(out).values()) == (sorted(new.values()) if is_replaced else [])


@pytest.mark.parametrize("is_old", [False, True])
def test_no_flipped_bit_in_the_corpus_reads_as_other_data(is_old, small_run, tmp_path):
    run = shutil.copytree(RELEASES / "b8c3723/finished", tmp_path / "old") if is_old else small_run
    path, settings, rng = run / "corpus.parquet", Manifest.read(run), random.Random(0)
    columns = ["id", "text", "label"] + ["tokens"] * (not is_old)
    data, true, found = path.read_bytes(), corpus_file.read(run, settings).select(columns), 0
    for _ in range(400):
        flipped = bytearray(data)
        flipped[rng.randrange(len(data))] ^= 1 << rng.randrange(8)
        path.write_bytes(flipped)
        table = corpus_file.read_if_whole(run, settings)
        assert table is None or table.select(columns) == true
        found += table is None
    assert found > 200


def test_a_zeroed_block_in_the_corpus_is_mended_from_the_data(small_run, corpus_csv, stylevec):
    path, before = small_run / "corpus.parquet", contents(small_run)
    path.write_bytes(before[path][:200] + bytes(512) + before[path][712:])
    for words in (["status"], ["aggregate"], ["train", "--out"]):
        assert str(corpus_csv) in stylevec(*words, small_run, status=2).err
    stylevec("train", corpus_csv, "--out", small_run)
    assert [path.parent.name for path, _ in contents(small_run).items() ^ before.items()] == ["history"]
