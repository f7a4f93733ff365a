"""`score`, the baselines that are made on request, and comparing by removal."""

import json
from statistics import fmean

import gguf
import numpy as np
import pytest
import torch
from sklearn.decomposition import PCA

from jobs import api
from steering import StyleVector
from tests.jobs.compare.conftest import read_json
from tests.jobs.runs import contents, styles
from tests.tiny import SENTENCES, write_csv


def lines_of(outcome):
    return [json.loads(line) for line in outcome.out.splitlines()]


def test_the_classes_means_score_0_and_1_and_the_best_reader_is_named(stylevec, small_run, tmp_path):
    used = api.aggregate(small_run).sentences()
    data = write_csv(tmp_path / "used.csv", list(zip(used.text, used.label, strict=True)))
    vector = small_run / "styles/activation/positive.safetensors"
    lines = lines_of(stylevec("score", data, "--vector", vector))
    assert [line["text"] for line in lines] == list(used.text)
    means = [fmean(line["score"] for line in lines if line["label"] == label) for label in ("negative", "positive")]
    assert means == pytest.approx([0, 1], abs=1e-2)

    outcome = stylevec("score", data, "--vector", small_run)
    assert [line["scores"]["activation/positive"] for line in lines_of(outcome)] == pytest.approx(
        [line["score"] for line in lines], abs=1e-3
    )
    assert "AUC" in outcome.err and outcome.err.count("reads best") == 2


def test_texts_need_no_labels_and_stay_text_in_the_heat_map(stylevec, small_run, tmp_path):
    texts = ["<script>alert(1)</script> é", " ".join(text for text, _ in SENTENCES)]
    (tmp_path / "mine.txt").write_text("\n".join(texts), "utf-8")
    words = ["score", tmp_path / "mine.txt", "--vector", small_run / "styles/trained/positive.safetensors", "--tokens"]
    lines = lines_of(stylevec(*words, "--html", tmp_path / "map.html"))

    assert ["".join(line["tokens"]) for line in lines] == texts and "label" not in lines[0]
    assert all(len(line["tokens"]) == len(line["token_scores"]) for line in lines)
    page = (tmp_path / "map.html").read_text()
    assert "&lt;" in page and "<script" not in page
    assert "is not a heat map" in stylevec(*words, "--html", tmp_path / "mine.txt", status=2).err


def test_pca_and_probe_are_made_on_request_and_compared(stylevec, small_run, briefly):
    assert not styles(small_run, "pca")
    stylevec("compare", small_run, *briefly, "--methods", "pca,probe")
    assert {row["method"] for row in read_json(small_run)["best"]} == {"pca", "probe"}

    rows = api.aggregate(small_run).sentences(vectors=True)
    inside, outside = (np.stack(rows.activation[rows.label == label])[:, 0] for label in ("positive", "negative"))
    component = PCA(1).fit(inside - outside).components_[0]
    pca, probe = (styles(small_run, method)["positive"][0][0] for method in ("pca", "probe"))
    assert abs(torch.cosine_similarity(pca, torch.tensor(component), dim=0)) > 0.999
    assert (inside @ probe.numpy()).mean() > (outside @ probe.numpy()).mean()


def test_a_run_of_activations_has_a_vector_for_each_sentence(model_dir, tmp_path):
    rows = api.activations(SENTENCES[:8], model=model_dir, out=tmp_path).sentences(vectors=True)
    assert np.stack(rows.vector).shape == (8, 3, 128)


def test_a_comparison_by_removal_stores_no_strength_for_adding(stylevec, small_run, briefly):
    before = contents(small_run / "styles")
    said = stylevec(
        "compare", small_run, *briefly, "--mode", "cap", "--system", "be good", "--methods", "activation,random"
    )
    assert "free of the style" in said.out and contents(small_run / "styles") == before
    assert {row["method"] for row in read_json(small_run)["results"]} == {"activation", "random", "unsteered"}


def foreign_gguf(path, layers=(1, 2), **keys):
    writer = gguf.GGUFWriter(path, "controlvector")
    for key, value in keys.items():
        writer.add_string(key, value)
    for layer in layers:
        writer.add_tensor(f"direction.{layer}", np.random.default_rng(layer).normal(size=128).astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def test_a_gguf_that_is_to_be_projected_out_is_used_so_and_never_exported(stylevec, model_dir, tmp_path):
    meant, plain = (
        foreign_gguf(tmp_path / "meant.gguf", **{"glp.mode": "project"}),
        foreign_gguf(tmp_path / "plain.gguf"),
    )
    words = ["generate", "the soup", "--model", model_dir, "--max-new-tokens", 8, "--vector"]
    assert stylevec(*words, meant).out == stylevec(*words, plain, "--mode", "ablate").out != stylevec(*words, plain).out
    for form in ("--gguf", "--lora", "--checkpoint"):
        refusal = stylevec("export", meant, "--model", model_dir, form, tmp_path / "out", status=2)
        assert "meant to be taken out" in refusal.err


def test_a_ggufs_model_hint_warns_and_outlasts_a_mix(stylevec, model_dir, tmp_path):
    def hinted(name, hint):
        return foreign_gguf(tmp_path / name, **{"controlvector.model_hint": hint})

    words = ["generate", "hi", "--model", model_dir, "--max-new-tokens", 1, "--vector"]
    assert "made for a qwen2 model" in stylevec(*words, hinted("qwen.gguf", "qwen2")).err
    assert "made for" not in stylevec(*words, hinted("a.gguf", "llama")).err
    said = stylevec(
        "export", tmp_path / "a.gguf", "--vector", hinted("b.gguf", "llama"), "--gguf", tmp_path / "mix.gguf"
    )
    assert StyleVector.load(tmp_path / "mix.gguf").model_type == "llama" and "warning" not in said.err


def test_some_of_a_vectors_layers_can_be_chosen(stylevec, model_dir, tmp_path):
    words = ["generate", "the soup", "--model", model_dir, "--max-new-tokens", 8, "--vector"]
    whole, part = foreign_gguf(tmp_path / "whole.gguf"), foreign_gguf(tmp_path / "part.gguf", layers=[2])
    assert stylevec(*words, whole, "--layers", 2).out == stylevec(*words, part).out
    assert "has no layer 4" in stylevec(*words, whole, "--layers", 4, status=2).err
