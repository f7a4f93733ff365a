"""Runs whose rows are answers to prompts."""

import csv
import json

import pytest
import torch

import steering
import trainer
from jobs.compare.held_out import seen_rows
from jobs.run.folder import Run
from steering.model.hooks import adding
from tests.jobs import runs
from tests.tiny import SUBJECTS, WORDS, tiny_lm

PAIRS = [
    (f"{'so ' * index}{subject}?", *(WORDS[label][index] for label in WORDS))
    for index in range(4)
    for subject in SUBJECTS
]


def write(path, rows, header=("prompt", "positive", "negative")):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([header, *rows])
    return path


def ids_of(lm, prompt):
    chat = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    return lm.tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)


def log_likelihood(lm, prompt, text):
    start, [answer] = ids_of(lm, prompt), lm.encode([text])
    with torch.no_grad():
        loss = lm.model(torch.tensor([start + answer]), labels=torch.tensor([[-100] * len(start) + answer])).loss
    return -len(answer) * loss.item()


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_the_loss_and_the_activation_are_the_answers_after_the_chat_template(kind):
    lm = tiny_lm(kind)
    chat = [{"role": role, "content": text} for role, text in zip(("system", "user"), SUBJECTS, strict=False)]
    rows = [("so good", "a", "the soup?"), ("so good", "b", "our room was " * 20), ("dull", "a", chat)]

    trained = {own.id: own for own in trainer.train(lm, rows, layers=[2, 3], max_steps=5)}
    recorded = {own.id: own for own in steering.record(lm, rows, layers=[2, 3])}

    for place, (text, _, prompt) in enumerate(rows):
        with adding(lm.model, [2, 3], trained[str(place)].vector):
            assert trained[str(place)].loss == pytest.approx(-log_likelihood(lm, prompt, text), rel=1e-3, abs=1e-3)
        states = lm.model(torch.tensor([ids_of(lm, prompt) + lm.encode([text])[0]]), output_hidden_states=True)
        expected = torch.stack(states.hidden_states[3:5])[:, 0, -1]
        torch.testing.assert_close(recorded[str(place)].vector, expected, rtol=1e-3, atol=1e-3)


def test_a_prompt_is_too_long_only_where_the_answer_has_no_room_after_it(lm, monkeypatch, caplog):
    monkeypatch.setattr("steering.model.language_model.MAX_SENTENCE_TOKENS", 8)
    rows = [("fine", "a", "our room was " * 40), ("poor", "b", "our room was " * 200)]
    assert [own.text for own in trainer.train(lm, rows, max_steps=1)] == ["fine"]
    assert "Skipped 'poor'" in caplog.text


def test_shards_and_a_resume_without_the_data_equal_one_run(stylevec, model_dir, tmp_path):
    flags = [write(tmp_path / "pairs.csv", PAIRS), "--model", model_dir, "--max-loss", 12]
    stylevec("train", *flags, "--limit", 24, "--out", tmp_path / "whole")
    for shard in ("1/2", "0/2"):
        stylevec("train", *flags, "--limit", 12, "--shard", shard, "--out", tmp_path / "parts")
    stylevec("train", "--limit", 24, "--out", tmp_path / "parts")

    whole, parts = ({row["id"]: row["loss"] for row in runs.rows(tmp_path / name)} for name in ("whole", "parts"))
    assert len(whole) == 24
    assert parts == pytest.approx(whole, rel=1e-2, abs=1e-2)


def test_the_comparison_gives_the_change_in_log_odds_on_held_out_pairs(stylevec, lm, model_dir, tmp_path):
    run, prompts = tmp_path / "run", tmp_path / "subjective.txt"
    prompts.write_text("\n".join(SUBJECTS[:4]))
    quick = ["--prompts", prompts, "--embedding-model", model_dir, "--max-new-tokens", 3, "--strengths", "0.5,1"]
    data = write(tmp_path / "pairs.csv", PAIRS)

    out = stylevec("run", data, "--model", model_dir, "--max-loss", 12, "--limit", 40, "--out", run, *quick).out

    used = set(seen_rows(Run.open(run))["prompt"].to_pylist())
    held_out = [pair for pair in PAIRS if pair[0] not in used]

    def log_odds():
        return torch.tensor([log_likelihood(lm, q, good) - log_likelihood(lm, q, bad) for q, good, bad in held_out])

    def shifts():
        found = json.loads((run / "compare.json").read_text())["pairs"]
        return {(own["method"], own["label"], own["strength"]): own for own in found}

    with steering.StyleVector.load(run / "styles/trained/positive.safetensors").apply(lm.model, strength=0.5):
        steered = log_odds()
    change, found = steered - log_odds(), shifts()["trained", "positive", 0.5]
    assert found["pairs"] == len(held_out) == 9
    assert found["shift"] == pytest.approx(change.mean().item(), abs=1e-2)
    assert found["wrong_way"] == pytest.approx((change < 0).double().mean().item())
    assert {method for method, _, _ in shifts()} >= {"trained", "activation", "contrast", "random", "prompted"}
    assert "log-odds" in out.lower()
    assert "log-odds" in (run / "report.html").read_text().lower()

    test_file = write(tmp_path / "test.csv", [*held_out[:5], *(pair for pair in PAIRS if pair[0] in used)])
    stylevec("compare", run, *quick, "--pairs", test_file)
    assert {own["pairs"] for own in shifts().values()} == {5}
    seen = write(tmp_path / "seen.csv", [pair for pair in PAIRS if pair[0] in used])
    assert "has not used" in stylevec("compare", run, *quick, "--pairs", seen, status=2).err
