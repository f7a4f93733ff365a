"""A run cuts long texts into sentences."""

import json
import re
from itertools import pairwise

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer

from benchmarks.baselines import plain_score
from jobs import api
from jobs.compare.diagnostics import sample_across_texts
from jobs.compare.held_out import judge_rows
from jobs.corpus import Row
from jobs.run.folder import Run
from jobs.run.long_texts import CONTEXT_TOKENS, LONG_TEXT, MOST_SENTENCE_TOKENS, _spans, as_sentences, text_id
from jobs.run.styles import read_styles
from jobs.run.vector_table import half_of
from jobs.settings import DEFAULT_MODEL
from steering import LanguageModel
from steering.model.sentences import LONGEST_PROMPT, start_context
from tests.jobs.compare.conftest import read_json
from tests.jobs.runs import manifest, rows
from tests.tiny import SENTENCES, WORDS, write_csv


def review(label, first, count):
    texts = [text for text, own in SENTENCES * 3 if own == label][first : first + count]
    return " ".join(f"{text}." for text in texts), label


SHORT = SENTENCES[:2]
LONG = [review("positive", 0, 12), review("negative", 5, 14)]


def cut(text, token_chars=4):
    return [(text[before:start], text[start:end]) for before, start, end in _spans(text, token_chars)]


def test_a_text_is_cut_after_sentences_and_a_long_sentence_after_a_clause():
    text = (
        'Yes. We waited an hour and he said "no."  The soup was cold, the bread was stale, and when we asked for the '
        "bill it had three things on it that we never ate.\n\n1. Do not go there on a Sunday."
    )
    assert cut(text) == [
        ("", 'Yes. We waited an hour and he said "no."'),
        ('an hour and he said "no."', "  The soup was cold, the bread was stale,"),
        (
            "was cold, the bread was stale,",
            " and when we asked for the bill it had three things on it that we never ate.\n\n",
        ),
        ("on it that we never ate.\n\n", "1. Do not go there on a Sunday."),
    ]


def test_a_script_without_spaces_is_cut_at_its_own_marks():
    assert [own for _, own in cut("今天的天气非常好。我们一起去公园散步。然后回家吃晚饭吧。", 1)] == [
        "今天的天气非常好。",
        "我们一起去公园散步。",
        "然后回家吃晚饭吧。",
    ]


@settings(derandomize=True, max_examples=200)
@given(st.text("ab .,\n。", min_size=1, max_size=300), st.floats(0.3, 6))
def test_the_sentences_make_up_the_text_and_none_is_long(text, token_chars):
    spans = list(_spans(text, token_chars))
    assert "".join(text[start:end] for _, start, end in spans) == text
    assert all(0 < end - start <= MOST_SENTENCE_TOKENS * token_chars + 1 for _, start, end in spans)
    assert all(0 <= start - before <= CONTEXT_TOKENS * token_chars + 1 for before, start, _ in spans)


@pytest.mark.parametrize(
    "end", ["这家酒店的服务非常好房间也很干净" * 5, "🎉😍" * 40, "a8F3kQ9z" * 20], ids=["Chinese", "emoji", "code"]
)
def test_a_part_in_a_script_that_takes_more_tokens_has_no_long_piece(lm, end):
    lm = LanguageModel(lm.model, AutoTokenizer.from_pretrained(DEFAULT_MODEL))
    text = "We stayed for three nights and the staff were wonderful throughout the whole visit. " * 12 + end
    pieces = as_sentences(lm, [Row("1", text, "a")])
    assert "".join(pieces["text"].to_pylist()) == text and max(pieces["tokens"].to_pylist()) <= LONG_TEXT


def test_the_sentences_of_a_text_share_its_prompt(lm):
    pieces = as_sentences(lm, [Row("1", *LONG[0], prompt := "how was it " * 1000)])
    assert pieces["prompt"].to_pylist() == [prompt] * len(pieces) and pieces.nbytes < 2 * len(prompt) < 10**5


def test_a_probes_sample_comes_from_many_texts(lm):
    pieces = as_sentences(lm, [Row(str(number), *review("positive", number, 40)) for number in range(20)])
    ids = sample_across_texts(pieces, 30)["id"].to_pylist()
    assert len(ids) == 30 and len(set(map(text_id, ids))) == 20


def test_a_long_text_whose_prompt_is_refused_is_named_once(stylevec, model_dir, tmp_path):
    data = [*((*own, "so") for own in SHORT), (*LONG[0], "so " * LONGEST_PROMPT)]
    lines = [json.dumps({"text": text, "label": label, "prompt": prompt}) for text, label, prompt in data]
    (tmp_path / "data.jsonl").write_text("\n".join(lines))
    said = stylevec("activations", tmp_path / "data.jsonl", "--model", model_dir, "--out", tmp_path / "run").err
    assert "Skipped 1 row whose" in said and said.count("line 3") == 1


@pytest.mark.parametrize("prompt", ["", "how was it"])
def test_each_sentence_follows_its_prompt_and_the_words_before_it_and_its_loss_replays(prompt, lm, model_dir, tmp_path):
    data = [{"text": text, "label": label, "prompt": prompt} for text, label in [*LONG, *SHORT]]
    run = api.train(data, out=tmp_path, model=model_dir, device="cpu", max_steps=3)
    table, stored, own = run.sentences(), {row["id"]: row for row in rows(tmp_path)}, manifest(tmp_path)

    texts = table.groupby(table["id"].map(text_id))["text"].agg("".join)
    assert sorted(texts) == sorted(text for text, _ in [*LONG, *SHORT])
    assert (run.status.long_texts, run.status.done, table["tokens"].max() <= LONG_TEXT) == (2, len(table), True)
    assert sum(table["before"] != "") == len(table) - 4
    for earlier, row in pairwise(table.itertuples()):
        assert (earlier.before + earlier.text).endswith(row.before)
        start = [*start_context(lm, prompt, own["start_ids"]), *lm.encode([row.before])[0]]
        token_ids, vector = stored[row.id]["token_ids"], torch.tensor(stored[row.id]["vector"])
        assert (lm.tokenizer.decode(token_ids), len(token_ids)) == (row.text, row.tokens)
        assert row.loss == pytest.approx(
            plain_score(lm.model, own["layers"], start, token_ids, vector)[0].item(), rel=1e-3
        )


def test_no_text_is_too_long_and_the_limit_counts_texts(stylevec, model_dir, tmp_path):
    data = write_csv(
        tmp_path / "data.csv",
        [review(label, first, 130) for label, first in zip(("positive", "negative") * 2, range(4), strict=True)],
    )
    done = stylevec(
        "activations", data, "--model", model_dir, "--device", "cpu", "--limit", 2, "--out", tmp_path / "run"
    )
    run = Run.open(tmp_path / "run")

    assert min(run.corpus["tokens"].to_pylist()) > 512 and not len(run.skipped)
    assert "Cut into sentences" in done.out and "2 texts of over 40 tokens" in done.out
    assert (
        len({half_of(key) for key in run.selection["id"].to_pylist() if key.startswith(run.used_rows["id"][0].as_py())})
        == 1
    )
    unused = set(run.corpus["text"].to_pylist()) - set(run.used_rows["text"].to_pylist())
    assert (
        len(unused) == 2
        and {own for texts in judge_rows(run, ["negative", "positive"]).texts.values() for own in texts} == unused
    )
    assert sum(style.count for style in read_styles(run.path)["activation"].values()) == len(run.selection)


def test_whole_texts_stay_whole_and_a_run_does_not_change_its_mind(stylevec, model_dir, tmp_path):
    job = [write_csv(tmp_path / "data.csv", LONG), "--model", model_dir, "--device", "cpu", "--max-steps", 1]
    stylevec("train", *job, "--out", tmp_path / "whole", "--whole-texts")
    stylevec("train", *job, "--out", tmp_path / "whole", "--max-steps", 2)
    assert sorted(row["text"] for row in rows(tmp_path / "whole")) == sorted(text for text, _ in LONG)

    stylevec("train", *job, "--out", tmp_path / "cut")
    said = stylevec("train", *job, "--out", tmp_path / "cut", "--whole-texts", status=2).err
    assert "has no --whole-texts, which cannot change, but --whole-texts was given" in said


def test_a_run_of_an_earlier_release_keeps_its_whole_texts_when_its_corpus_is_mended(stylevec, model_dir, tmp_path):
    job = [write_csv(tmp_path / "data.csv", LONG), "--model", model_dir, "--max-steps", 1, "--out", tmp_path / "run"]
    stylevec("train", *job, "--whole-texts")
    values = manifest(tmp_path / "run")
    del values["whole_texts"]
    (tmp_path / "run/run.json").write_text(json.dumps(values))
    (tmp_path / "run/corpus.parquet").unlink()
    stylevec("train", *job)
    assert (api.status(tmp_path / "run").total, len(rows(tmp_path / "run"))) == (2, 2)


def test_a_run_whose_prompts_are_all_too_long_does_not_begin(stylevec, model_dir, tmp_path):
    lines = [json.dumps({"text": text, "label": label, "prompt": "so " * LONGEST_PROMPT}) for text, label in SHORT]
    (tmp_path / "data.jsonl").write_text("\n".join(lines))
    said = stylevec("train", tmp_path / "data.jsonl", "--model", model_dir, "--out", tmp_path / "run", status=2).err
    assert re.search(r"The prompt has [\d,]+ tokens, and the limit is 16,384", said)
    assert not (tmp_path / "run/run.json").exists()


def test_long_texts_are_probed_and_compared_by_their_sentences(stylevec, model_dir, briefly, tmp_path):
    data = write_csv(tmp_path / "data.csv", [review(label, first, 11) for first in range(6) for label in WORDS])
    said = stylevec("layers", data, "--model", model_dir).err
    stylevec("run", data, "--model", model_dir, "--out", tmp_path / "run", "--methods", "activation", *briefly)
    comparison, count = read_json(tmp_path / "run"), api.status(tmp_path / "run").activations.done

    assert count > 36 and f"on {count} sentences" in said and comparison["roc"][0]["sentences"] == count
    assert any("10 texts of over 40 tokens" in note for note in comparison["notes"])
