"""Runs for which the model writes rows: from a description, or a neutral class beside the user's only one."""

import hashlib
import json
import shutil

import pyarrow.parquet as pq
import pytest

from jobs import api
from jobs.cli import main
from jobs.compare.held_out import judge_rows
from jobs.corpus import Row
from jobs.corpus.chats import normalised
from jobs.run.folder import Run
from jobs.run.manifest import Manifest
from jobs.run.written import Order, orders
from jobs.work import writing
from jobs.work.signals import Stopped
from steering.evaluation.prompt_sets import prompt_key
from tests.jobs import runs
from tests.tiny import SENTENCES, write_csv
from trainer.refining.material import material, reserved_keys

PIRATE = ["--describe", "pirate=Answer like a pirate."]
BRIEFLY = ["--limit", 8, "--max-steps", 2, "--max-loss", 1000]


def corpus(run):
    return pq.read_table(run / "corpus.parquet").to_pylist()


@pytest.fixture(scope="module")
def described(model_dir, tmp_path_factory):
    run = tmp_path_factory.mktemp("described") / "run"
    assert main(list(map(str, ["train", *PIRATE, *BRIEFLY, "--model", model_dir, "--out", run]))) == 0
    return run


@pytest.fixture
def prompts_read(monkeypatch):
    """Those that the model writes an answer to."""
    seen, start_context = [], writing.start_context
    monkeypatch.setattr(
        writing, "start_context", lambda lm, prompt, ids: seen.append(prompt) or start_context(lm, prompt, ids)
    )
    return seen


def test_a_description_gives_pairs_whose_prompts_do_not_hold_it(described):
    rows = corpus(described)
    answers = {
        label: {row["prompt"]: row["text"] for row in rows if row["label"] == label} for label in ("pirate", "neutral")
    }
    shared = answers["pirate"].keys() & answers["neutral"].keys()

    assert len(shared) > 100
    assert all(answers["pirate"][prompt] != answers["neutral"][prompt] for prompt in shared)
    assert {(row["model_written"], "Answer like" in row["prompt"]) for row in rows} == {(True, False)}
    assert runs.styles(described, "trained").keys() == {"pirate", "neutral"}


def test_the_prompts_are_those_that_stored_texts_answer_however_the_bundled_ones_grow(described):
    prompts = "\n".join(order.prompt for order in orders(Manifest.read(described), []))
    assert hashlib.sha256(prompts.encode()).hexdigest()[:16] == "dda78d5cb41e3c4b"


def test_stopped_writing_goes_on_where_it_was_and_ends_as_if_unbroken(
    stylevec, described, model_dir, tmp_path, monkeypatch, prompts_read
):
    run, save = tmp_path / "run", writing.save_texts

    def save_and_stop(*given):
        save(*given)
        raise Stopped

    with monkeypatch.context() as patch:
        patch.setattr(writing, "save_texts", save_and_stop)
        stylevec("train", *PIRATE, *BRIEFLY, "--model", model_dir, "--out", run, status=75)
    assert "under way" in stylevec("status", run).out
    done, prompts_read[:] = len(json.loads((run / "written.json").read_text())["texts"]), []

    stylevec("train", "--out", run)

    asked = [f"{order.prompt} {order.description}".strip() for order in orders(Manifest.read(run), [])]
    assert corpus(run) == corpus(described)
    assert 0 < done < len(asked)
    assert list(dict.fromkeys(prompts_read)) == asked[done:]


def test_rows_are_never_written_twice_not_even_for_a_damaged_corpus(stylevec, described, tmp_path, prompts_read):
    run = shutil.copytree(described, tmp_path / "run")
    (run / "corpus.parquet").write_bytes(b"PAR1")

    stylevec("train", *PIRATE, "--limit", 12, "--out", run)

    texts = {row["id"].partition(".")[0] for row in runs.rows(run)}
    assert [row | {"cuts": ""} for row in corpus(run)] == [row | {"cuts": ""} for row in corpus(described)]
    assert (len(texts), prompts_read) == (12, [])


def test_the_description_is_what_the_comparison_asks_for(stylevec, described, briefly, tmp_path):
    run = shutil.copytree(described, tmp_path / "run")

    stylevec("run", "--out", run, *briefly, "--judge", "ngrams")

    assert json.loads((run / "compare.json").read_text())["protocol"]["ask"]["pirate"] == "Answer like a pirate."
    assert "model-written" in (page := (run / "report.html").read_text()) and "Rows that the model wrote" in page
    comparison = json.loads((run / "compare.json").read_text())
    refined = api.aggregate(run).styles["refined"]
    assert {label: own.refining.request for label, own in refined.items()} == {"pirate": "Answer like a pirate."}
    assert comparison["labels"] == ["pirate"] and {own["label"] for own in comparison["written"]} == {
        "pirate",
        "neutral",
    }


def test_it_suggests_the_described_class_and_no_row_answers_a_prompt_that_is_held_out(stylevec, described, tmp_path):
    run = shutil.copytree(described, tmp_path / "run")
    assert stylevec("train", "--out", run).out.rstrip().endswith("pirate.safetensors")
    held_out = reserved_keys() | {prompt_key(prompt) for prompt in material().held_out_prompts}
    assert not {prompt_key(row["prompt"]) for row in corpus(run)} & held_out


def test_one_class_gets_a_seeded_neutral_one_that_workers_share(stylevec, model_dir, tmp_path, prompts_read):
    own = SENTENCES[:48:2]
    flags = [write_csv(tmp_path / "a.csv", own), *BRIEFLY, "--model", model_dir]
    stylevec("train", *flags, "--out", tmp_path / "one")
    stylevec("train", *flags, "--out", tmp_path / "other", "--seed", 1)
    prompts_read.clear()
    for shard in ("1/2", "0/2"):
        stylevec("train", *flags, "--out", tmp_path / "shards", "--shard", shard)

    one, other = ({row["text"] for row in corpus(tmp_path / name) if row["model_written"]} for name in ("one", "other"))
    assert {(row["text"], row["label"]) for row in corpus(tmp_path / "one") if not row["model_written"]} == set(own)
    assert one != other
    assert (corpus(tmp_path / "shards"), len(prompts_read)) == (corpus(tmp_path / "one"), len(own))
    assert {label: facts["count"] for label, (_, facts) in runs.styles(tmp_path / "shards", "trained").items()} == {
        "positive": "4",
        "neutral": "4",
    }


def reworded(stylevec, model_dir, folder, texts, *flags):
    """The run, and each text with what the model made of it."""
    data, run = write_csv(folder / "a.csv", [(text, "diary") for text in texts]), folder / "run"
    stylevec("train", data, *BRIEFLY, *flags, "--model", model_dir, "--out", run)
    given = [Row(row["id"], row["text"], "diary") for row in corpus(run) if not row["model_written"]]
    originals = [order.original.text for order in orders(Manifest.read(run), given)]
    return Run.open(run), list(zip(originals, json.loads((run / "written.json").read_text())["texts"], strict=True))


def test_a_sample_of_one_class_has_each_row_with_its_rewording_in_the_same_typography(stylevec, model_dir, tmp_path):
    texts = [f"so , it is {'very ' * (number % 3)}day {number} ." for number in range(40)]

    run, rewordings = reworded(stylevec, model_dir, tmp_path, texts, "--max-chars", 25, "--whole-texts")

    rows = run.selection.to_pylist()
    diary, neutral = ([row["text"] for row in rows if row["label"] == label] for label in ("diary", "neutral"))
    assert len(diary) == 4
    assert neutral == [normalised(dict(rewordings)[text]) for text in diary]
    assert all(text == text.lower() and '"' not in text for _, text in rewordings)


def test_the_judges_of_one_class_see_no_row_over_max_chars(stylevec, model_dir, tmp_path):
    texts = [f"it is {'very ' * 6 * (number % 2)}day {number} ." for number in range(40)]
    run, _ = reworded(stylevec, model_dir, tmp_path, texts, "--max-chars", 25, "--whole-texts")
    assert set(judge_rows(run, ["diary", "neutral"]).texts["diary"]) == {*texts[::2]} - {
        *run.selection["text"].to_pylist()
    }


@pytest.mark.parametrize(
    ("text", "is_junk"),
    [
        ("Where are you going?", False),
        ("whither goest thou", True),
        ("Here is the rewritten text in plain, everyday language:", True),
        ("Where to, where to, where to, where to, where to", True),
        ("I'm sorry, but I can't rewrite or help with that. As an AI, I do not", True),
    ],
)
def test_a_rewording_that_is_none_is_left_out(text, is_junk):
    assert writing._is_junk(text, Order("neutral", "", original=Row("id", "Whither goest thou?", "bard"))) is is_junk


def test_a_rewording_has_room_in_step_with_its_original(stylevec, model_dir, tmp_path):
    texts = ["Yes.", " ".join(text for text, _ in SENTENCES[:4])]

    _, rewordings = reworded(stylevec, model_dir, tmp_path, texts)

    short, long = (max(len(text) for original, text in rewordings if original == own) for own in texts)
    assert 0 < 3 * short < long


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--describe", "pirate"], "LABEL="),
        (["--describe", "pirate= "], "LABEL="),
        (["--describe", "pirate=Arr.", "Pirate=Ho."], "twice"),
        ([*PIRATE, "--max-chars", 50], "--max-chars"),
        ([*PIRATE, "--text-column", "text"], "its flags"),
        (["a.csv", *PIRATE], "DATA"),
    ],
)
def test_a_description_that_cannot_be_followed_is_refused(stylevec, model_dir, tmp_path, words, message):
    assert message in stylevec("train", *words, "--model", model_dir, "--out", tmp_path / "run", status=2).err
    assert not (tmp_path / "run").exists()


def test_another_description_needs_another_run(stylevec, described):
    before = runs.contents(described)
    assert "another --out" in stylevec("train", "--describe", "pirate=Arr.", "--out", described, status=2).err
    assert runs.contents(described) == before
