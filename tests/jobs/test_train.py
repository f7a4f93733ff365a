import json
import shlex
import shutil

import pandas as pd
import pytest
import torch

import steering
from benchmarks.baselines import plain_score
from tests.jobs.runs import assert_is_mean_difference, contents, manifest, rows, styles
from tests.tiny import SENTENCES, save, tiny_lm, write_csv


@pytest.fixture
def train(stylevec, model_dir, tmp_path):
    """Starts a run on these sentences, in the folder `new`."""

    def run(sentences, *flags, status=0):
        data = write_csv(tmp_path / "data.csv", sentences)
        return stylevec("train", data, "--model", model_dir, "--out", tmp_path / "new", *flags, status=status)

    return run


def kept(run, limit=5):
    return [(row["label"], row["vector"]) for row in rows(run) if row["loss"] < limit]


def test_a_run_holds_true_rows_and_their_mean_difference(small_run, model_dir):
    settings, model = manifest(small_run), steering.load(model_dir, device="cpu").model
    assert len({row["id"] for row in rows(small_run)}) == len(rows(small_run)) == 24
    for row in rows(small_run):
        vector = torch.tensor(row["vector"])
        loss, exact = plain_score(model, settings["layers"], settings["start_ids"], row["token_ids"], vector)
        assert (row["loss"], row["exact"]) == (pytest.approx(loss.item(), abs=2e-3), exact)
    assert_is_mean_difference(small_run, "trained", kept(small_run))
    assert {path.name for path in small_run.iterdir()} == {
        "run.json",
        "corpus.parquet",
        "history",
        "sentences",
        "stages",
        "activations",
        "styles",
    }


def test_pandas_and_datasets_open_the_rows_as_they_are(small_run, tmp_path):
    from datasets import Dataset

    columns = ["id", "text", "label", "token_ids", "loss", "steps", "exact", "vector"]
    assert list(pd.read_parquet(small_run / "sentences").columns) == columns
    table = Dataset.from_parquet(str(small_run / "sentences" / "*.parquet"), cache_dir=str(tmp_path / "cache"))
    assert torch.tensor(table[0]["vector"]).shape == (3, 128)


def test_the_output_names_the_model_shows_progress_and_ends_with_counts_and_a_command(train, stylevec, model_dir):
    done = train(SENTENCES[:10], "--hold-out", 0, "--device", "cpu")
    assert f"Training {model_dir} on cpu (float32), layers 3,4,5" in done.err
    assert "10/10 sentences, 10 kept" in done.err and "100%|" in done.err
    assert ["positive", "5", "5", "5"] in [line.split() for line in done.out.splitlines()]
    assert "share of the residual" in done.out
    assert "The model ran on the packed path." in done.out
    assert "warning" not in done.err
    program, *words = shlex.split(done.out.splitlines()[-1])
    assert program == "stylevec" and stylevec(*words).out.strip()


def test_the_summary_says_why_a_run_took_the_slow_path(stylevec, corpus_csv, tmp_path):
    model = save(tiny_lm("gpt2"), tmp_path / "model")
    done = stylevec("train", corpus_csv, "--model", model, "--limit", 2, "--max-steps", 1, "--out", tmp_path / "run")
    assert "the general path, because the packed path does not serve gpt2 models." in done.out


def test_with_no_data_a_new_run_takes_the_bundled_sample(stylevec, model_dir, tmp_path):
    stylevec("train", "--model", model_dir, "--limit", 2, "--max-steps", 1, "--out", tmp_path / "run")
    assert len(pd.read_parquet(tmp_path / "run" / "corpus.parquet")) >= 240


def test_a_finished_run_needs_neither_its_model_nor_its_data_and_does_not_change(stylevec, model_dir, tmp_path):
    model, data = shutil.copytree(model_dir, tmp_path / "model"), write_csv(tmp_path / "data.csv", SENTENCES[:4])
    stylevec("train", data, "--model", model, "--out", tmp_path / "run")
    before = contents(tmp_path / "run")
    shutil.rmtree(model)
    data.unlink()
    for words in (["train", "--out"], ["aggregate"], ["status"]):
        assert "Trained 4 of 4" in stylevec(*words, tmp_path / "run").out
    assert contents(tmp_path / "run") == before


def test_a_larger_limit_extends_the_run_and_keeps_its_rows(stylevec, small_run):
    before = rows(small_run)
    done = stylevec("train", "--out", small_run, "--limit", 30)
    assert len(rows(small_run)) == manifest(small_run)["limit"] == 30
    assert all(row in rows(small_run) for row in before)
    assert_is_mean_difference(small_run, "trained", kept(small_run))
    assert styles(small_run, "activation")["positive"][1]["complete"] == "false"
    assert "unfinished" in done.out


def test_more_steps_retry_only_what_was_not_kept(stylevec, train, tmp_path):
    run = tmp_path / "new"
    train(SENTENCES[:16], "--hold-out", 0, "--max-steps", 7)
    before = [row for row in rows(run) if row["loss"] < 5]
    assert 0 < len(before) < 16
    stylevec("train", "--out", run, "--max-steps", 100)
    assert len(kept(run)) == len(rows(run)) == 16
    assert all(row in rows(run) for row in before)


def test_over_long_whole_texts_are_skipped_counted_and_shown(stylevec, train, tmp_path):
    done = train([*SENTENCES[:4], ("Soup " * 300, "positive"), ("", "negative")], "--whole-texts")
    assert "Skipped 1 row: no text" in done.err
    assert "Skipped 1 sentence" in done.err and "tokens: Soup Soup" in done.err
    assert len(rows(tmp_path / "new")) == 4
    status = json.loads(stylevec("status", tmp_path / "new", "--json").out)
    assert (status["total"], status["done"], status["skipped"], status["complete"]) == (4, 4, 1, True)


HARD = [(f"{word} Zq7#xW!p@Lk9$vB2&mN4*Jh6^Gf8(Dc1)Sa3", "hard") for word in "abc"]


def test_a_class_with_nothing_kept_gets_no_vector_and_a_warning_with_the_cure(train, tmp_path):
    done = train([*SENTENCES[:6], *HARD], "--max-steps", 30)
    assert "Nothing was kept of hard" in done.err and "--max-steps above 30" in done.err
    assert styles(tmp_path / "new", "trained").keys() == {"positive", "negative"}


def test_uneven_yields_get_a_warning(train):
    done = train([*SENTENCES[:6], *((text, "negative") for text, _ in HARD)], "--hold-out", 0, "--max-steps", 30)
    assert "100% of positive but 50% of negative" in done.err


def test_a_sentence_that_overflows_is_stored_reported_and_in_no_mean(stylevec, lm, tmp_path):
    with torch.no_grad():
        lm.model.get_input_embeddings().weight[lm.encode(["#"])[0]] = 1e5
    data, run = write_csv(tmp_path / "data.csv", [*SENTENCES[:4], ("# soup", "positive")]), tmp_path / "run"
    done = stylevec("train", data, "--model", save(lm, tmp_path / "model"), "--dtype", "fp16", "--out", run)
    assert "'# soup' turned non-finite" in done.err
    assert (len(rows(run)), len(kept(run))) == (5, 4)
    assert_is_mean_difference(run, "trained", kept(run))
    assert "1 activation vectors are not finite" in stylevec("activations", "--out", run).err
    assert styles(run, "activation")["positive"][0].isfinite().all()


def test_any_label_gets_a_safe_and_distinct_file_name(train, tmp_path):
    labels = ["../../up", "a/b", "a\\b", "a?b", "CON", ".", "-rf", "é" * 300, "😀", "very good", "\x1b[31m"]
    done = train([(text, label) for (text, _), label in zip(SENTENCES, labels, strict=False)])
    assert styles(tmp_path / "new", "trained").keys() == set(labels)
    names = {path.stem for path in tmp_path.rglob("*.safetensors") if path.parent == tmp_path / "new/styles/trained"}
    assert len(names) == len(labels)
    assert all(name == "very good" or (name.isascii() and name[0].isalnum() and "~" in name) for name in names)
    assert "\x1b" not in done.out + done.err


def test_a_config_file_gives_flags_and_the_command_line_wins(stylevec, model_dir, corpus_csv, tmp_path):
    config, run = tmp_path / "job.toml", tmp_path / "run"
    values = {"data": [str(corpus_csv)], "model": str(model_dir), "out": str(run), "layers": [1, 2], "limit": 90}
    values |= {"max-steps": 2, "max_loss": 7.5, "dtype": "bf16", "pooling": "mean", "trust-remote-code": False}
    config.write_text("\n".join(f"{key} = {json.dumps(value)}" for key, value in values.items()))
    stylevec("train", "--config", config, "--limit", 4)
    stylevec("activations", "--config", config, "--limit", 4)
    expected = {"layers": [1, 2], "limit": 4, "max_steps": 2, "max_loss": 7.5, "dtype": "bfloat16", "pooling": "mean"}
    assert expected.items() <= manifest(run).items()
