import json
import os
import shutil
import signal
from dataclasses import replace

import pandas as pd
import pytest
import torch
from safetensors.torch import save_file

from jobs import api
from jobs.cli import main
from jobs.compare.held_out import judge_rows
from jobs.run import units
from jobs.run.folder import Run
from jobs.run.styles import refinings
from jobs.settings import RefineSettings, TrainSettings
from jobs.work.running import checked
from jobs.work.teaching import teaching_for
from steering import StyleVector
from steering.evaluation import EMBEDDING_MODEL
from steering.evaluation.prompt_sets import prompt_key
from tests.jobs.processes import wait_for
from tests.jobs.runs import contents, styles
from tests.tiny import SENTENCES, save, tiny_lm, write_csv


@pytest.fixture(scope="session")
def quick(model_dir):
    return ["--embedding-model", str(model_dir), "--device", "cpu"]


@pytest.fixture(scope="session")
def unrefined(corpus_csv, tmp_path_factory):
    """Refining decodes thousands of tokens, so its model has only two blocks."""
    folder = tmp_path_factory.mktemp("unrefined")
    model = save(tiny_lm(num_hidden_layers=2), folder / "model")
    api.train(corpus_csv, model=model, layers=0, limit=24, max_loss=20, max_steps=20, device="cpu", out=folder / "run")
    return api.activations(out=folder / "run", device="cpu").path


@pytest.fixture
def small_run(unrefined, tmp_path):
    return shutil.copytree(unrefined, tmp_path / "run")


@pytest.fixture(scope="session")
def refined(unrefined, quick, tmp_path_factory):
    """Not to be changed."""
    run = shutil.copytree(unrefined, tmp_path_factory.mktemp("refined") / "run")
    assert main(["refine", str(run), *quick]) == 0
    return run


@pytest.fixture
def run(refined, tmp_path):
    return shutil.copytree(refined, tmp_path / "copy")


def assert_same(run, other):
    found, expected = styles(run, "refined"), styles(other, "refined")
    assert found.keys() == expected.keys() == {"positive", "negative"}
    for label, (vector, metadata) in expected.items():
        assert torch.equal(found[label][0], vector)
        assert [found[label][1][key] for key in ("lessons", "held_out_rewards")] == [
            metadata["lessons"],
            metadata["held_out_rewards"],
        ]


def test_each_class_gets_a_vector_with_a_strength_and_nothing_is_done_twice(stylevec, run, quick):
    assert styles(run, "refined").keys() == {"positive", "negative"}
    for label, (_, metadata) in styles(run, "refined").items():
        assert (metadata["started_from"], metadata["label"]) == ("trained", label)
        assert float(metadata["strength"]) == (metadata["improved"] == "true")
    before = contents(run)
    assert "The vectors are in" in stylevec("refine", run, *quick).out
    stylevec("aggregate", run)
    assert contents(run) == before and not (run / "refining").exists()
    assert set(api.results(run).method) == {"trained", "activation", "activation-matched", "refined"}


def test_a_signal_stops_it_and_the_same_command_ends_as_if_unbroken(stylevec, small_run, refined, quick, start):
    steps = api.status(small_run).saved_steps
    process = start("refine", small_run, *quick)
    wait_for(lambda: list(small_run.glob("refining/*.safetensors")) or not process.is_alive)
    process.send(signal.SIGUSR1)
    process.ends(75)
    assert api.status(small_run).saved_steps > steps
    assert set(api.results(small_run).status) == {"unfinished"}
    assert "begins again" not in stylevec("refine", small_run, *quick).err
    assert_same(small_run, refined)


def test_workers_share_the_classes(stylevec, small_run, refined, quick, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("from tests.brief_recipe import BRIEF, use; use(BRIEF)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    (small_run / "refining").mkdir()
    (small_run / "refining/negative.safetensors").write_bytes(b"torn")
    outcome = stylevec("refine", small_run, "--workers", 2, *quick)
    assert outcome.out.count("The vectors are in") == 1
    assert "Refining " not in outcome.err  # this process's own log, so the workers did it
    assert_same(small_run, refined)


def test_it_takes_one_class_another_method_and_the_users_prompts_which_compare_then_leaves_out(
    stylevec, small_run, quick, tmp_path
):
    (tmp_path / "mine.txt").write_text("the soup\nmy coat\nthe band")
    (tmp_path / "test.txt").write_text("The soup!\nour room\nher talk")
    stylevec(
        "refine", small_run, "--label", "Positive", "--from", "activation", "--prompts", tmp_path / "mine.txt", *quick
    )
    [(label, (_, metadata))] = styles(small_run, "refined").items()
    assert (label, metadata["started_from"]) == ("positive", "activation")

    small = ["--strengths", "5%", "--max-new-tokens", 3, *quick]
    stylevec("compare", small_run, "--prompts", tmp_path / "test.txt", *small)
    comparison = json.loads((small_run / "compare.json").read_text())
    [prompts] = comparison["protocol"]["prompts"]
    assert sorted(prompts["sweep"] + prompts["test"]) == ["her talk", "our room"] and "refined" in comparison["methods"]
    assert "refined on" in stylevec("compare", small_run, "--prompts", tmp_path / "mine.txt", *small, status=2).err


def test_of_strengths_that_tie_a_refined_vector_takes_the_nearest_to_its_own(stylevec, run, briefly):
    style = StyleVector.load(path := run / "styles/refined/negative.safetensors")
    refining = replace(style.refining, held_out_strength=1)
    replace(style, vector=-style.vector, refining=refining).save(
        path
    )  # unlike `trained`, even where refining kept that
    for _ in range(2):  # the first comparison's choice must not move the second's
        stylevec("compare", run, *briefly, "--strengths", "0.00001,0.00002")
        results = json.loads((run / "compare.json").read_text())["results"]
        chosen = {row["method"]: row["strength"] for row in results if row["label"] == "negative"}
        assert (chosen["refined"], chosen["trained"], chosen["random"]) == (0.00002, 0.00001, 0.00001)


def test_the_sweep_goes_by_a_refined_vectors_own_strength_and_the_report_says_what_it_learned_from(
    stylevec, run, quick, tmp_path
):
    style = StyleVector.load(path := run / "styles/refined/negative.safetensors")
    made = {"improved": True, "lessons": {"request": 9, "corpus": 2, "student": 4}}
    refining = replace(style.refining, held_out_strength=0.01, **made)
    replace(style, vector=-style.vector, refining=refining).save(path)
    (tmp_path / "test.txt").write_text("our room\nher talk")
    only = ["--toward", "negative", "--methods", "refined", "--max-new-tokens", 1]
    stylevec("compare", run, "--prompts", tmp_path / "test.txt", *only, *quick)
    answers = pd.read_csv(run / "answers.csv")
    assert answers[answers.method == "refined"].strength.max() == 0.01
    page = (run / "report.html").read_text()
    assert "2 by the model steered by the trained vector, 9 by the model asked for the style, 4 by itself" in page


def test_a_changed_start_is_noted_and_run_refines_it_again(stylevec, run, briefly):
    before = styles(run, "refined")
    assert "began with has changed" in stylevec("run", "--out", run, "--limit", 28, "--no-refine", *briefly).err
    assert "began with has changed" not in stylevec("run", "--out", run, "--refine").err
    assert styles(run, "refined")["positive"][1]["start_digest"] != before["positive"][1]["start_digest"]


@pytest.mark.parametrize(
    ("flags", "is_chat_model", "labels"),
    [
        (["--toward", "negative"], True, {"negative"}),
        (["--no-refine"], True, set()),
        (["--methods", "trained,activation"], True, set()),
        (["--methods", "trained,activation,refined", "--toward", "positive"], True, {"positive"}),
        ([], False, set()),
        (["--refine", "--toward", "positive"], False, {"positive"}),
    ],
)
def test_run_refines_on_a_chat_model_unless_told_not_to(
    stylevec, corpus_csv, briefly, tmp_path, flags, is_chat_model, labels
):
    lm = tiny_lm(num_hidden_layers=2)
    lm.tokenizer.chat_template = lm.tokenizer.chat_template if is_chat_model else None
    job = ["--model", save(lm, tmp_path / "model"), "--layers", 0, "--limit", 8, "--max-loss", 1000, "--device", "cpu"]
    stylevec("run", corpus_csv, "--out", tmp_path / "run", *job, *briefly, *flags)
    assert styles(tmp_path / "run", "refined").keys() == labels
    methods = json.loads((tmp_path / "run/compare.json").read_text())["methods"]
    assert {"trained", "activation"} <= set(methods) and ("refined" in methods) == bool(labels)


def test_the_teachers_follow_the_flags_and_only_other_ones_make_run_refine_again(stylevec, run, briefly):
    def made(*flags):
        stylevec("run", "--out", run, "--toward", "negative", *briefly, *flags)
        return refinings(Run.open(run))["negative"]

    first = made()
    assert "negative" in first.request and first == made()
    asked = made("--ask", "negative=so bad", "--teacher", "request")
    assert asked.request == "so bad" and "corpus" not in asked.lessons
    steered = made("--teacher", "corpus")
    assert not steered.request and "request" not in steered.lessons


@pytest.fixture
def replies_run(unrefined, tmp_path):
    rows = [(text, label, f"how was {place}") for place, (text, label) in enumerate(SENTENCES[:24])]
    return api.activations(rows, model=unrefined.parent / "model", layers=0, limit=16, out=tmp_path / "replies").path


def teaching_of(run, label="positive", compared=(), **flags):
    return teaching_for(Run.open(run), RefineSettings(out=run, **flags), label, compared)


def test_rows_with_prompts_are_fitted_themselves_and_a_comparison_leaves_their_prompts_out(stylevec, replies_run):
    stylevec("refine", replies_run, "--from", "activation", "--label", "positive")
    refining = refinings(Run.open(replies_run))["positive"]
    rows = [row for row in Run.open(replies_run).selection.to_pylist() if row["label"] == "positive"]
    assert teaching_of(replies_run) == ([(row["prompt"], row["text"]) for row in rows], "", False)
    assert refining.lessons["replies"] == 8 and "corpus" not in refining.lessons and not refining.reward_judge
    assert {prompt_key(row["prompt"]) for row in rows} <= set(refining.seen_prompts.split())


def test_the_flags_choose_between_the_replies_and_the_words(replies_run):
    replies = teaching_of(replies_run).replies
    asking = {"ask": "positive=so good"}
    assert teaching_of(replies_run, **asking) == (replies, "so good", False)
    assert teaching_of(replies_run, **asking, teacher="corpus") == (replies, "", False)
    assert teaching_of(replies_run, **asking, teacher="request") == ((), "so good", False)
    assert teaching_of(replies_run, compared=[replies[0].prompt]).replies == replies[1:]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_request_is_read_from_a_file(small_run, tmp_path, encoding):
    text = "@all: tone = café talk.\n\nKeep {braces} and $HOME."
    (file := tmp_path / "my prompt.txt").write_text(f"{text}\n", encoding, newline="\r\n")
    settings = RefineSettings(out=small_run, ask=f"positive=@{file}")
    described = TrainSettings(out=tmp_path, describe={"warm": f"@{file}"})
    file.unlink()  # a worker or a SLURM job is given the settings again, and needs no file
    assert teaching_for(Run.open(small_run), replace(settings), "positive").request == text
    assert replace(described).descriptions == {"warm": text}


@pytest.mark.parametrize(
    ("value", "cause"),
    [("@missing.txt", "Cannot read missing.txt"), ("@empty.txt", "is empty"), ("empty.txt", "positive=@empty.txt")],
)
def test_a_bad_file_for_a_request_is_refused(stylevec, small_run, tmp_path, monkeypatch, value, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty.txt").write_text("\n")
    assert cause in stylevec("refine", small_run, "--ask", f"positive={value}", status=2).err


def test_classes_with_no_words_learn_from_the_corpus_alone(stylevec, unrefined, quick, tmp_path):
    data = write_csv(tmp_path / "ab.csv", [(text, "ab"[label == "positive"]) for text, label in SENTENCES])
    job = {"model": unrefined.parent / "model", "layers": 0, "limit": 8, "max_loss": 1000, "device": "cpu"}
    run = api.train(data, out=tmp_path / "ab", **job).path
    assert "no words for the style of a" in stylevec("refine", run, "--teacher", "request", *quick, status=2).err
    stylevec("refine", run, "--label", "a", *quick)
    refining = StyleVector.load(run / "styles/refined/a.safetensors").refining
    assert not refining.request and refining.lessons.keys() <= {"corpus", "student"} and refining.lessons


@pytest.mark.parametrize(("rows", "labels"), [(SENTENCES[:8], {"positive"}), (SENTENCES[:8:2], set())])
def test_a_class_of_one_row_is_left_to_the_judges(stylevec, unrefined, briefly, tmp_path, rows, labels):
    data = write_csv(tmp_path / "data.csv", [*rows, ("the band was loud", "stray")])
    job = ["--model", unrefined.parent / "model", "--layers", 0, "--max-loss", 1000, "--max-steps", 2]
    stylevec("run", data, "--out", tmp_path / "run", *job, "--toward", "positive", "stray", *briefly)
    assert styles(tmp_path / "run", "refined").keys() == labels


def test_a_half_done_class_of_an_earlier_method_begins_again_and_says_so(stylevec, small_run, refined, quick):
    (small_run / "refining").mkdir()
    state = {name: torch.ones(1, 128) for name in ("direction", "result", "mean_gradient", "mean_square")}
    save_file(state, small_run / "refining/negative.safetensors", {"task": "0f", "rounds": "3", "checksum": "1"})
    assert "another version" in stylevec("refine", small_run, *quick).err
    assert_same(small_run, refined)


def test_a_vector_that_was_refined_with_other_settings_is_kept(stylevec, run, quick):
    file = run / "styles/refined/positive.safetensors"
    first = file.read_bytes()
    stylevec("refine", run, *quick, "--label", "positive", "--from", "activation")
    assert [path.read_bytes() for path in file.parent.glob("positive.*.kept")] == [first]

    before = contents(run)
    stylevec("refine", run)
    assert contents(run) == before


def test_a_users_file_at_the_refined_vectors_path_is_set_aside(stylevec, run, quick):
    (file := run / "styles/refined/positive.safetensors").write_text("mine")
    assert "was moved to" in stylevec("refine", run, *quick).err
    assert [path.read_text() for path in file.parent.glob("positive.*.kept")] == ["mine"]


def test_exporting_a_refined_vector_whose_start_has_changed_says_so(stylevec, run, tmp_path):
    exporting = ["export", run / "styles/refined/positive.safetensors", "--strength", 1, "--checkpoint"]
    assert "out of date" not in stylevec(*exporting, tmp_path / "first").err
    stylevec("train", "--out", run, "--limit", 28, "--device", "cpu")
    assert "out of date" in stylevec(*exporting, tmp_path / "second").err


@pytest.mark.parametrize(("improved", "method"), [(True, "refined"), (False, "trained")])
def test_before_any_comparison_try_next_and_export_lead_to_a_vector_that_refining_improved(
    stylevec, run, tmp_path, improved, method
):
    for path in run.glob("styles/refined/*"):
        style = StyleVector.load(path)
        replace(style, usable=True, refining=replace(style.refining, improved=improved)).save(path)
    assert stylevec("train", "--out", run).out.rstrip().endswith(f"{method}/positive.safetensors")
    said = stylevec("export", run, "--label", "positive", "--checkpoint", tmp_path / "steered").err
    assert method in said


def test_no_judge_is_fitted_on_what_refining_has_read(run):
    own = Run.open(run)
    judged = {text for texts in judge_rows(own, ["positive", "negative"]).texts.values() for text in texts}
    read = set(own.refining_rows["text"].to_pylist())
    assert len(read) == 40 and judged == {*own.corpus["text"].to_pylist()} - read - {*own.selection["text"].to_pylist()}


def test_submit_takes_it(stylevec, small_run, quick):
    script = stylevec(
        "submit", "--dry-run", "--array", "0-1", "--", "refine", small_run, "--from", "activation", *quick
    )
    assert "--from activation" in script.out and "--shard" in script.out


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--label", "warm"], "names no class"),
        (["--from", "refined"], "Give --from one of"),
        (["--prompts", "no"], "Cannot read"),
    ],
)
def test_bad_input_is_refused(stylevec, run, flags, cause):
    before = contents(run)
    assert cause in stylevec("refine", run, *flags, status=2).err
    assert contents(run) == before


def test_a_study_tells_runs_apart_by_how_they_were_refined(run, quick, tmp_path):
    other = shutil.copytree(run, tmp_path / "other")
    assert main(["refine", str(other), "--teacher", "corpus", *quick]) == 0
    study = api.results(tmp_path, out=tmp_path / "study")
    assert not study.left_out and set(study.summary["teacher"]) == {"both", "corpus"}


def test_a_default_that_is_named_counts_as_given(run):
    """The run was refined with another embedder than the default."""

    def is_done(**flags):
        _, orders = checked(RefineSettings(out=run, **flags))
        return units.is_done(Run.open(run), orders.refining["positive"])

    assert is_done() and is_done(teacher="both") and not is_done(embedding_model=EMBEDDING_MODEL)


def test_a_class_of_one_row_is_left_out_unless_it_is_named(model_dir, stylevec, tmp_path):
    run = api.activations([*SENTENCES[:8], ("the soup", "odd")], model=model_dir, out=tmp_path).path
    assert checked(RefineSettings(out=run))[1].labels_to_refine == ["negative", "positive"]
    assert "too few rows" in stylevec("refine", run, "--from", "activation", "--label", "odd", status=2).err


def test_a_teacher_without_words_is_refused_before_any_training(model_dir, stylevec, briefly, tmp_path):
    data = write_csv(tmp_path / "data.csv", [(text, label[0]) for text, label in SENTENCES])
    command = ["run", data, "--model", model_dir, "--teacher", "request", "--out", tmp_path / "run", *briefly]
    assert "no words for the style" in stylevec(*command, status=2).err and not (tmp_path / "run").exists()
