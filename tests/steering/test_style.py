import re
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import pipeline

import steering
from steering import InputError, StyleVector
from steering.model.hooks import residuals
from steering.style import Refining
from tests.steering.model.test_hooks import IDS, style_for

GREEDY = {"max_new_tokens": 6, "do_sample": False, "eos_token_id": None}


def test_a_file_gives_back_the_vector_and_all_its_metadata(lm, tmp_path):
    style = replace(style_for(lm, (2, 10)), label="très/warm", recommended_strength=2.5, extra={"note": "x"})
    style.save(tmp_path / "style.safetensors")
    loaded = StyleVector.load(tmp_path / "style.safetensors")
    assert torch.equal(loaded.vector, style.vector)
    assert (repr(loaded), loaded.metadata) == (repr(style), {"strength": "2.5", "note": "x"})
    assert loaded.strength == 2.5
    assert load_file(tmp_path / "style.safetensors").keys() == {"layer.2", "layer.10"}


def test_a_new_process_with_only_the_file_gets_the_same_steered_logits(model_dir, tmp_path):
    lm = steering.load(model_dir, device="cpu")
    style = style_for(lm, (1, 3))
    style.save(tmp_path / "style.safetensors")
    script = """
import safetensors.torch, steering, torch
style = steering.StyleVector.load("style.safetensors")
model = steering.load(style.model, device="cpu").model
with style.apply(model, strength=2):
    safetensors.torch.save_file({"logits": model(torch.tensor([[0, 40, 41, 42]])).logits}, "logits.safetensors")
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    with style.apply(lm.model, strength=2):
        torch.testing.assert_close(load_file(tmp_path / "logits.safetensors")["logits"], lm.model(IDS[:1]).logits)


def test_other_files_are_refused_by_name(model_dir, tmp_path):
    (tmp_path / "empty").touch()
    for path in (
        model_dir / "model.safetensors",
        model_dir / "config.json",
        tmp_path / "empty",
        tmp_path / "no",
        tmp_path,
    ):
        with pytest.raises(InputError, match=f"{re.escape(str(path))}.*RUN/styles/"):
            StyleVector.load(path)


def test_a_file_of_a_newer_format_is_refused(tmp_path):
    save_file({"something": torch.zeros(1)}, tmp_path / "new.safetensors", {"format": "2"})
    with pytest.raises(InputError, match=r"format 2.*Upgrade"):
        StyleVector.load(tmp_path / "new.safetensors")


def test_vectors_add_subtract_and_scale_as_their_steering_does(lm):
    warm, cold = (
        replace(style_for(lm, (1, 2)), recommended_strength=3.0),
        replace(style_for(lm, (2, 4), 1), label="cold"),
    )
    mixed = 2 * warm - cold / 2 + -warm
    assert (mixed.layers, mixed.label, mixed.strength) == ((1, 2, 4), "2 * warm - 0.5 * cold + -warm", 1)
    with mixed.apply(lm.model):
        logits = lm.model(IDS).logits
    with warm.apply(lm.model, strength=2 - 3), cold.apply(lm.model, strength=-0.5):
        torch.testing.assert_close(lm.model(IDS).logits, logits, atol=1e-3, rtol=0)


def test_vectors_of_two_models_do_not_add(lm):
    with pytest.raises(InputError, match=r"LlamaForCausalLM.*other/model"):
        style_for(lm) + replace(style_for(lm), model="other/model")


def test_a_pipeline_is_steered_like_generate(lm):
    writer = pipeline("text-generation", model=lm.model, tokenizer=lm.tokenizer, device="cpu")
    plain = steering.generate(lm, "the soup", template="none", max_new_tokens=6)
    with style_for(lm).apply(lm.model, strength=3):
        [piped] = writer("the soup", return_tensors=True, **GREEDY)
        steered = steering.generate(lm, "the soup", template="none", max_new_tokens=6)
    assert lm.tokenizer.decode(piped["generated_token_ids"][-6:]) == steered != plain


def test_a_rows_strength_follows_it_through_beam_search(lm):
    style = style_for(lm)
    with style.apply(lm.model, strength=[0, 3]):
        together = lm.model.generate(IDS, num_beams=2, **GREEDY)
    for row, strength in enumerate([0, 3]):
        with style.apply(lm.model, strength):
            assert torch.equal(lm.model.generate(IDS[[row]], num_beams=2, **GREEDY)[0], together[row])
    with style.apply(lm.model, strength=[1, 2, 3]), pytest.raises(InputError, match="3 strengths for a batch of 2"):
        lm.model(IDS)


def test_answer_only_leaves_the_prompt_unsteered_but_for_its_last_token(lm):
    style, before = style_for(lm), residuals(lm.model, IDS, [2])
    with style.apply(lm.model, answer_only=True):
        moved = residuals(lm.model, IDS, [2]) - before
    assert not moved[:, :-1].any()
    torch.testing.assert_close(moved[:, -1], style.vector.expand(2, -1, -1), atol=1e-3, rtol=0)


def test_answer_only_gives_one_text_with_the_cache_on_or_off_and_for_each_prompt_in_turn(lm):
    with style_for(lm).apply(lm.model, strength=3):
        everywhere = lm.model.generate(IDS, **GREEDY)
    with style_for(lm).apply(lm.model, strength=3, answer_only=True):
        first, *others = (lm.model.generate(IDS, use_cache=use, **GREEDY) for use in (True, False, False, True))
    assert all(torch.equal(first, other) for other in others)
    assert not torch.equal(first, everywhere)


def test_facts_keep_their_types_through_a_file_and_are_strings_in_metadata(lm, tmp_path):
    refining = Refining(started_from="trained", improved=False, rounds=3, held_out_rewards=(0.5, 0.25))
    facts = {"revision": "1234", "count": 7, "complete": False, "usable": False, "refining": refining}
    replace(style_for(lm, (1,)), **facts).save(tmp_path / "style.safetensors")
    loaded = StyleVector.load(tmp_path / "style.safetensors")
    assert {name: getattr(loaded, name) for name in facts} == facts and not loaded.extra
    assert {"improved": "false", "count": "7", "held_out_rewards": "[0.5, 0.25]"}.items() <= loaded.metadata.items()
