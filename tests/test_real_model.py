"""The real command on the real default model."""

import json
import shlex
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import steering
from benchmarks.baselines import plain_score
from benchmarks.llama_gguf import write_gguf_model
from jobs.settings import DEFAULT_MODEL
from steering.evaluation.evaluator import RIVALS
from tests import llama_cpp
from tests.jobs.runs import assert_is_mean_difference, manifest, rows


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    out = tmp_path_factory.mktemp("real") / "run"
    command = Path(sys.executable).with_name("stylevec")
    subprocess.run([command, "train", "--limit", "32", "--device", "cpu", "--out", out], check=True)
    return out


@pytest.fixture(scope="module")
def real_lm():
    return steering.load(DEFAULT_MODEL, device="cpu")


def test_the_bundled_sample_trains_to_true_and_exact_vectors(run, real_lm):
    settings, stored = manifest(run), rows(run)
    assert (settings["layers"], real_lm.tokenizer.decode(settings["start_ids"])) == ([17, 18, 19], "<|im_start|>\n")
    assert len(settings["revision"]) == 40
    assert [row["exact"] and row["loss"] < 5 for row in stored] == [True] * 32
    for row in stored[::4]:
        vector = torch.tensor(row["vector"])
        loss, exact = plain_score(real_lm.model, settings["layers"], settings["start_ids"], row["token_ids"], vector)
        assert (loss.item(), exact) == (pytest.approx(row["loss"], abs=2e-3), True)
    assert_is_mean_difference(run, "trained", [(row["label"], row["vector"]) for row in stored])


def test_a_vector_that_helps_is_recommended_tried_in_chats_and_exported(stylevec, tmp_path, monkeypatch):
    open_questions = RIVALS.read_text().splitlines()[-36:]  # this model shows no mood on real tasks
    (prompts := tmp_path / "subjective.txt").write_text("\n".join(open_questions))
    (facts := tmp_path / "facts.csv").write_text("question,answer\nWhat is the capital of France?,Paris")
    few = [
        "--prompts",
        prompts,
        "--facts",
        facts,
        "--max-new-tokens",
        16,
        "--strengths",
        "10%",
        "--system",
        "Be brief.",
    ]
    own = ["--methods", "activation,unsteered", "--toward", "negative", "--device", "cpu"]

    said = stylevec("run", "--limit", 64, "--out", run := tmp_path / "run", *few, *own).out

    comparison = json.loads((run / "compare.json").read_text())
    [verdict] = comparison["verdicts"]
    assert verdict["usable"] and "negative: Use the activation vector" in said and "--system 'Be brief.'" in said
    [in_chats] = [row for row in comparison["results"] if (row["method"], row["kind"]) == ("activation", "third turn")]
    assert in_chats["answers"] == 8
    assert steering.StyleVector.load(run / verdict["file"]).strength == verdict["strength"]
    exported = stylevec("export", run, "--label", "negative", "--gguf", tmp_path / "out.gguf").out
    assert exported.endswith(f":{verdict['strength']:g}\n")

    monkeypatch.setattr("jobs.compare.comparison.WEAK_JUDGE", 1.01)  # which no judge can meet
    assert "no vector is recommended by them" in stylevec("compare", run, *few, *own).err
    assert not steering.StyleVector.load(run / verdict["file"]).usable


def test_the_cached_model_serves_offline(run, stylevec, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    vector = run / "styles/trained/positive.safetensors"
    answer = stylevec("generate", "What is the capital of France?", "--vector", vector, "--strength", 0.5).out
    assert "Paris" in answer


@pytest.mark.skipif(not shutil.which("llama-debug"), reason="llama.cpp's llama-debug is not on PATH")
def test_llama_cpp_steers_as_we_do_and_still_does_when_quantised(run, real_lm, stylevec, tmp_path):
    style = replace(steering.StyleVector.load(run / "styles/trained/positive.safetensors"), recommended_strength=2.0)
    style.save(tmp_path / "style.safetensors")
    flags = shlex.split(stylevec("export", tmp_path / "style.safetensors", "--gguf", tmp_path / "style.gguf").out)[-2:]
    text, full, small = "The food at the hotel was", tmp_path / "full.gguf", tmp_path / "small.gguf"
    ids = torch.tensor(real_lm.encode([text]))
    plain = real_lm.model(ids).logits[0, -1]
    with style.apply(real_lm.model, strength=2):
        steered = real_lm.model(ids).logits[0, -1]
    assert (steered - plain).abs().max() > 1

    write_gguf_model(real_lm, full)
    assert (llama_cpp.last_logits(full, text, *flags) - steered).abs().max() < 1e-3
    subprocess.run(["llama-quantize", full, small, "Q4_K_M"], check=True, capture_output=True)
    full.unlink()
    moved = llama_cpp.last_logits(small, text, *flags) - llama_cpp.last_logits(small, text)
    assert torch.corrcoef(torch.stack([moved, steered - plain]))[0, 1] > 0.9
