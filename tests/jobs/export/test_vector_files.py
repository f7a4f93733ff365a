"""A vector's file as it travels: damaged, mistaken, shared, or parted from its model."""

import json
import pickle
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from huggingface_hub import constants

from steering import InputError, StyleVector
from tests.jobs.cluster import hub
from tests.tiny import roughened, save

BRIEFLY = ("--max-new-tokens", 4, "--device", "cpu")


def write_by_hand(path, model, **metadata):
    header = {"format": "1", "model": str(model), "method": "trained", "label": "warm", **metadata}
    safetensors.torch.save_file({"layer.2": torch.ones(128)}, path, header)
    return path


def test_no_flipped_bit_changes_what_a_file_gives(stylevec, tmp_path):
    style = StyleVector(
        label="a", method="b", model="c", layers=(1, 4), vector=[[1, 2], [3, 4]], recommended_strength=2
    )
    style.save(file := tmp_path / "a.safetensors")
    whole = file.read_bytes()
    for bit in range(8 * len(whole)):
        file.write_bytes((int.from_bytes(whole) ^ 1 << bit).to_bytes(len(whole)))
        with pytest.raises(InputError, match=r"damaged|Upgrade"):
            StyleVector.load(file)


def test_a_flipped_bit_in_our_control_vector_is_refused(stylevec, vector_for, tmp_path):
    stylevec("export", vector_for()[2], "--gguf", file := tmp_path / "warm.gguf")
    file.write_bytes((int.from_bytes(whole := file.read_bytes()) ^ 1 << 24).to_bytes(len(whole)))
    assert "damaged" in stylevec("generate", "hi", "--vector", file, status=2).err


@pytest.mark.parametrize("strength", ["nan", "NaN", "1e999", "0.6x5", "", "true"])
@pytest.mark.parametrize("words", [["export"], ["info"], ["generate", "hi", "--vector"]])
def test_a_strength_that_is_no_number_is_refused(stylevec, model_dir, tmp_path, words, strength):
    file = write_by_hand(tmp_path / "warm.safetensors", model_dir, strength=strength)
    assert "strength" in stylevec(*words, file, status=2).err


@pytest.mark.parametrize("words", [["export"], ["generate", "hi", "--vector"]])
def test_a_vector_with_nan_is_refused(stylevec, vector_for, words):
    _, style, file = vector_for()
    (torch.nan * style).save(file)
    assert "NaN" in stylevec(*words, file, status=2).err


def test_a_mix_with_an_unusable_part_needs_a_strength(stylevec, vector_for, tmp_path):
    _, style, file = vector_for()
    (style + replace(style, usable=False, recommended_strength=None)).save(file)
    for words in (["generate", "hi", "--vector"], ["export", "--lora", tmp_path / "out"]):
        assert "Choose one with --strength" in stylevec(*words, file, status=2).err
    stylevec("generate", "hi", "--vector", file, "--strength", 1, *BRIEFLY)


@pytest.mark.parametrize(
    ("write", "kind"),
    [
        (lambda file: torch.save(torch.ones(128), file), "PyTorch .pt"),
        (lambda file: pickle.dump([1.0], file), "a pickle"),
        (lambda file: np.save(file, np.ones(128)), "NumPy"),
        (lambda file: file.write(b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n"), "git lfs pull"),
        (lambda file: file.write(b"<!doctype html><html>"), "a web page"),
    ],
)
def test_another_kind_of_file_is_named(stylevec, tmp_path, write, kind):
    with (path := tmp_path / "warm.safetensors").open("wb") as file:
        write(file)
    assert kind in stylevec("generate", "hi", "--vector", path, status=2).err


def test_shared_files_hold_no_path_and_their_model_is_still_found(
    stylevec, small_run, model_dir, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    in_run = small_run / "styles/trained/positive.safetensors"
    stylevec("export", shutil.copy(in_run, "copy.safetensors"))
    for file in (in_run, Path("copy.safetensors"), Path("copy.gguf")):
        assert bytes(model_dir.parent) not in file.read_bytes()
        assert StyleVector.load(file).model == str(model_dir)

    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", tmp_path / "another user's cache")
    assert StyleVector.load(in_run).model == str(model_dir)
    assert "Name its folder with --model" in stylevec("generate", "hi", "--vector", "copy.gguf", status=2).err
    assert "warning" not in stylevec("generate", "hi", "--vector", "copy.gguf", "--model", model_dir, *BRIEFLY).err


def test_a_model_that_has_changed_since_the_vector_was_made_is_refused(stylevec, vector_for, tmp_path):
    lm, _, file = vector_for()
    original = shutil.copytree(tmp_path / "model", tmp_path / "original")
    save(roughened(lm), tmp_path / "model")
    out = tmp_path / "out"
    for words in (["export", "--checkpoint", out], ["export", "--lora", out], ["generate", "hi", "--vector"]):
        assert "has changed since the vector was made" in stylevec(*words, file, status=2).err
    assert "warning" not in stylevec("export", file, "--checkpoint", out, "--model", original).err


def test_info_prints_what_a_file_holds(stylevec, small_run, model_dir):
    lines = stylevec("info", small_run / "styles/trained/positive.safetensors").out.splitlines()
    facts = {line[:14].strip(): line[14:] for line in lines}
    assert [facts[key] for key in ("label", "model", "method", "layers", "good answers")] == [
        "positive",
        str(model_dir),
        "trained",
        "3, 4, 5",
        "not measured",
    ]


def test_a_vector_on_the_hub_steers_as_its_file_does(stylevec, vector_for, tmp_path, monkeypatch):
    file = vector_for()[2]
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    with hub.serving({"owner/styles": tmp_path}) as address:
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}"
        )
        answer = stylevec("generate", "hi", "--vector", "hf:owner/styles/warm.safetensors", *BRIEFLY).out
        assert "The hub did not give" in stylevec("info", "hf:owner/styles/cold.safetensors", status=2).err
    assert answer == stylevec("generate", "hi", "--vector", file, *BRIEFLY).out
    assert "hf:OWNER/NAME/FILE" in stylevec("info", "hf:owner/styles", status=2).err


def test_answers_to_a_file_of_prompts_are_readable_json_lines(stylevec, model_dir, tmp_path):
    (tmp_path / "prompts.jsonl").write_text(json.dumps({"prompt": (prompt := "café 日本語\u2028\x9b?")}))
    [line] = stylevec(
        "generate", "--prompts", tmp_path / "prompts.jsonl", "--model", model_dir, *BRIEFLY
    ).out.splitlines()
    assert "café 日本語" in line and "\x9b" not in line and json.loads(line)["prompt"] == prompt


@pytest.mark.parametrize(
    "words", [["generate"], ["generate", "hi", "--system"], ["train", "--out", "run", "--describe"]]
)
def test_an_argument_that_is_not_utf8_is_refused(stylevec, words):
    assert "is not UTF-8" in stylevec(*words, "a=caf\udce9", status=2).err
