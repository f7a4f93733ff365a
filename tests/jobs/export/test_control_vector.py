import json
import shlex
from dataclasses import replace

import gguf
import pytest
import torch

from steering import StyleVector
from steering.model.continuation import continue_rows
from tests import llama_cpp
from tests.jobs.export.conftest import largest_file
from tests.jobs.runs import contents
from tests.steering.model.test_hooks import IDS
from tests.test_releases import RELEASES
from tests.tiny import save, tiny_lm


def directions(path):
    return {tensor.name: tensor.data.tolist() for tensor in gguf.GGUFReader(path).tensors}


def expected_directions(path):
    style = StyleVector.load(path)
    return {f"direction.{layer}": row for layer, row in zip(style.layers, style.vector.tolist(), strict=True)}


def recommend(path, strength):
    style = StyleVector.load(path)
    replace(style, recommended_strength=strength).save(path)


def test_the_file_is_at_strength_one_and_the_command_has_the_recommended_strength(stylevec, small_run, tmp_path):
    source, out = small_run / "styles/trained/positive.safetensors", tmp_path / "my $vector.gguf"
    recommend(source, 2.5)
    command = shlex.split(stylevec("export", source, "--gguf", out).out)
    assert command[-2:] == ["--control-vector-scaled", f"{out}:2.5"]
    assert directions(out) == expected_directions(source)
    fields = gguf.GGUFReader(out).fields
    keys = ("general.architecture", "controlvector.model_hint", "controlvector.layer_count")
    assert [fields[key].contents() for key in keys] == ["controlvector", "llama", 3]


def test_a_run_gives_the_favoured_method_or_else_the_trained_one_with_a_warning(stylevec, small_run, monkeypatch):
    monkeypatch.chdir(small_run.parent)
    assert "No comparison" in stylevec("export", small_run, "--label", "Positive").err
    assert directions("positive.gguf") == expected_directions(small_run / "styles/trained/positive.safetensors")

    favoured = small_run / "styles/activation/positive.safetensors"
    recommend(favoured, 0.75)
    comparison = json.loads((RELEASES / "8ef4c8f/finished/compare.json").read_text())
    comparison["verdicts"] = [verdict | {"favoured": "activation"} for verdict in comparison["verdicts"]]
    (small_run / "compare.json").write_text(json.dumps(comparison))
    assert "positive.gguf:0.75" in stylevec("export", "--label", "positive", small_run, "--gguf", "positive.gguf").out
    assert directions("positive.gguf") == expected_directions(favoured)


@pytest.mark.parametrize("flags", [[], ["--label", "warm"]])
def test_a_run_needs_one_of_its_labels(stylevec, small_run, flags):
    assert "negative, positive" in stylevec("export", small_run, *flags, status=2).err


def test_a_vector_at_layer_zero_is_refused_not_shifted_or_dropped(stylevec, small_run, tmp_path):
    style = StyleVector.load(small_run / "styles/trained/positive.safetensors")
    replace(style, layers=(0, 1, 2)).save(tmp_path / "low.safetensors")
    assert "layer 0" in stylevec("export", tmp_path / "low.safetensors", "--gguf", tmp_path / "out.gguf", status=2).err
    assert not (tmp_path / "out.gguf").exists()


def test_a_file_that_is_no_control_vector_is_not_overwritten(stylevec, small_run, tmp_path):
    (tmp_path / "model.gguf").write_bytes(b"GGUF weights")
    error = stylevec("export", small_run, "--label", "positive", "--gguf", tmp_path / "model.gguf", status=2).err
    assert "is not a control vector" in error
    assert (tmp_path / "model.gguf").read_bytes() == b"GGUF weights"


def test_a_file_that_the_user_did_not_name_is_not_replaced(stylevec, small_run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first, second = (small_run / f"styles/{method}/positive.safetensors" for method in ("trained", "activation"))
    stylevec("export", first)
    stylevec("export", first)
    assert "holds another export" in stylevec("export", second, status=2).err
    assert directions("positive.gguf") == expected_directions(first)


def test_a_disk_that_fills_at_any_point_leaves_the_old_file(stylevec, vector_for, tmp_path):
    file, out = vector_for()[2], tmp_path / "out.gguf"
    stylevec("export", file, "--gguf", out)
    before, size = contents(tmp_path), out.stat().st_size
    for room in (10, 300, size - 700, size - 1):
        with largest_file(room):
            assert f"{out}. What was saved is whole" in stylevec("export", file, "--gguf", out, status=2).err
        assert contents(tmp_path) == before


def test_a_model_that_the_vector_does_not_fit_is_refused(stylevec, vector_for, tmp_path):
    narrow = save(tiny_lm(hidden_size=64), tmp_path / "narrow")
    assert (
        "does not fit"
        in stylevec("export", vector_for()[2], "--model", narrow, "--gguf", tmp_path / "out", status=2).err
    )


def test_vectors_may_be_named_by_flag_alone_and_naming_none_is_refused(stylevec, small_run, tmp_path):
    source, out = small_run / "styles/trained/positive.safetensors", tmp_path / "out.gguf"
    stylevec("export", "--vector", source, "--gguf", out)
    assert directions(out) == expected_directions(source)
    assert "Name a style vector's file" in stylevec("export", status=2).err


def test_a_mix_has_its_strengths_in_the_file(stylevec, small_run, tmp_path):
    first, second = (
        small_run / "styles/trained/positive.safetensors",
        small_run / "styles/activation/negative.safetensors",
    )
    recommend(first, 2.5)
    out = tmp_path / "mix.gguf"
    assert stylevec("export", first, "--vector", second, "--strength", -0.5, "--gguf", out).out.endswith("mix.gguf:1\n")
    expected = 2.5 * StyleVector.load(first).vector - 0.5 * StyleVector.load(second).vector
    torch.testing.assert_close(torch.tensor(list(directions(out).values())), expected)


def test_our_gguf_makes_the_round_trip(stylevec, vector_for, tmp_path):
    _, style, file = vector_for()
    stylevec("export", file, "--gguf", gguf := tmp_path / "warm.gguf")
    back = StyleVector.load(gguf)
    assert torch.equal(back.vector, style.vector) and (back.layers, back.model) == (style.layers, style.model)
    answers = {stylevec("generate", "hi", "--max-new-tokens", 8, "--vector", own).out for own in (file, gguf)}
    assert len(answers) == 1


def test_llama_server_gives_the_steered_answer(stylevec, vector_for, tmp_path):
    lm, style, file = vector_for()
    stylevec("export", file, "--gguf", tmp_path / "warm.gguf")
    llama_cpp.answer_in_letters(lm)
    prompt = IDS[0].tolist()
    with style.apply(lm.model, 0.5):
        expected = continue_rows(lm, [prompt], 6)
    assert expected != continue_rows(lm, [prompt], 6)

    with llama_cpp.serving(lm, tmp_path, "--control-vector-scaled", "warm.gguf:0.5") as complete:
        assert [complete(prompt, 6)["tokens"]] == expected
