from dataclasses import replace
from pathlib import Path

import pytest
import safetensors.torch
import torch

from steering import StyleVector
from steering.export.gguf_files import write_control_vector
from tests.jobs.compare.conftest import COLD, WARM, read_answers, read_json


@pytest.fixture
def style(run):
    [file] = [row["file"] for row in read_json(run)["best"] if (row["method"], row["label"]) == ("trained", WARM)]
    return StyleVector.load(run / file)


def save_plain(path, rows):
    path.parent.mkdir(exist_ok=True)
    safetensors.torch.save_file({f"layer.{layer}": row.clone() for layer, row in rows.items()}, path)
    return path


def test_each_kind_of_file_is_a_method_named_after_it(run, style, quick, stylevec, tmp_path):
    (2 * style).save(ours := tmp_path / "doubled.safetensors")
    write_control_vector(replace(style / 2, model_type="llama"), gguf := tmp_path / "repeng.gguf", is_named=True)
    width = style.vector.shape[1]
    rows = {0: torch.ones(1, width).half(), 1: torch.zeros(width), 2: torch.ones(width)}
    plain = save_plain(tmp_path / "mine" / "trained.safetensors", rows)
    before = {path: path.read_bytes() for path in (ours, gguf, plain)}
    flags = ["--vector", f"{WARM}={ours}", "--vector", f"{WARM}={gguf}", f"{COLD}={plain}"]

    stylevec("compare", run, *quick, "--strengths", "0.5,1,2", *flags)

    comparison, answers = read_json(run), read_answers(run)

    def swept(method, strength):
        own = (method, WARM, strength, "sweep")
        return [row["answer"] for row in answers if (row["method"], row["label"], row["strength"], row["stage"]) == own]

    assert swept("doubled", "0.5") == swept("repeng", "2.0") == swept("trained", "1.0") != swept("trained", "2.0")
    files = {(row["method"], row["label"]): Path(row["file"]) for row in comparison["best"]}
    assert [files["doubled", WARM], files["repeng", WARM], files["mine/trained.safetensors", COLD]] == [*before]
    shares = {row["method"]: row["residual_share"] for row in comparison["geometry"]["vectors"] if row["label"] == WARM}
    assert shares["doubled"] == pytest.approx(2 * shares["trained"], rel=0.01)
    assert {verdict["favoured"] for verdict in comparison["verdicts"]} <= {"trained", "activation", "contrast"}
    assert {path: path.read_bytes() for path in before} == before


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (lambda width: {1: torch.ones(width + 1)}, "does not fit"),
        (lambda width: {6: torch.ones(width)}, "does not fit"),
        (lambda width: {-1: torch.ones(width)}, "layers -1 to -1) does not fit"),
        (lambda width: {1: torch.ones(width), 2: torch.ones(3)}, "shape"),
        (lambda width: {1: torch.ones(2, width)}, "shape"),
        (lambda width: {1: torch.full([width], torch.nan)}, "NaN"),
        (lambda width: {1: torch.zeros(width)}, "only zeros"),
        (lambda width: {}, "no tensor"),
    ],
)
def test_a_vector_that_does_not_fit_is_refused_by_name(run, compared, style, quick, stylevec, tmp_path, rows, message):
    file = save_plain(tmp_path / "odd.safetensors", rows(style.vector.shape[1]))
    error = stylevec("compare", run, *quick, "--vector", f"{WARM}={file}", status=2).err
    assert message in error
    assert str(file) in error
    assert read_json(run) == read_json(compared)


@pytest.mark.parametrize("kept", [0, 3, 20, 90, -40])
def test_a_truncated_control_vector_is_refused(run, style, quick, stylevec, tmp_path, kept):
    write_control_vector(style, file := tmp_path / "cut.gguf", is_named=True)
    file.write_bytes(file.read_bytes()[:kept])
    assert (
        f"{file} is not a style vector" in stylevec("compare", run, *quick, "--vector", f"{WARM}={file}", status=2).err
    )
