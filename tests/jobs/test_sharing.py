"""Files that are made to be handed on have no request, no system prompt, and no hash of a user's prompt."""

import json
import shutil
from dataclasses import replace

import pytest
from markupsafe import escape
from safetensors import safe_open

from jobs import api
from steering import InputError, StyleVector
from steering.evaluation.prompt_sets import prompt_key
from tests.jobs.runs import contents
from tests.test_releases import MODEL, RELEASES
from tests.tiny import save, tiny_lm

SECRET = "Zanzibar"
PROMPTS = ["my coat", "the band", "a day out"]


def assert_has_none(texts, *paths):
    files = {path: path.read_bytes() for path in paths if path.is_file()}
    for folder in (path for path in paths if not path.is_file()):
        found = contents(folder)
        assert found
        files |= found
    assert not [(path, text) for path, content in files.items() for text in texts if text.encode() in content]


def test_a_request_and_the_users_prompts_stay_in_the_runs_folder(stylevec, corpus_csv, brief, tmp_path):
    model = save(tiny_lm(num_hidden_layers=3), tmp_path / "model")
    (prompts := tmp_path / "mine.txt").write_text("\n".join(PROMPTS))
    for name in ("a", "b"):
        run = api.activations(corpus_csv, model=model, layers=1, limit=8, out=tmp_path / "runs" / name).path
        words = {"ask": {"positive": f"{SECRET} {name}"}, "system": f"{SECRET} first"}
        api.refine(run, label="positive", from_="activation", prompts=prompts, embedding_model=model, **words)
        api.compare(run, toward="positive", **words, **brief)
    vector = run / "styles/refined/positive.safetensors"
    stylevec("export", vector, "--strength", 1, "--gguf", tmp_path / "out.gguf")
    stylevec("export", vector, "--strength", 1, "--checkpoint", tmp_path / "checkpoint")
    study = api.results(tmp_path / "runs", out=tmp_path / "study")

    refining = api.aggregate(run).styles["refined"]["positive"].refining
    assert refining.request == f"{SECRET} b" and prompt_key(PROMPTS[0]) in refining.seen_prompts
    assert set(study.summary["ask"]) == {"text 1", "text 2"}
    private = [SECRET, refining.task, refining.prompts_digest, *map(prompt_key, PROMPTS)]
    exports = [tmp_path / name for name in ("out.gguf", "checkpoint", "study")]
    assert_has_none(private, run / "styles", run / "report.html", *exports)


def test_a_description_is_not_in_the_report(model_dir, brief, tmp_path):
    job = {"model": model_dir, "limit": 4, "methods": "activation,prompted", "out": tmp_path}
    api.run(describe={"warm": SECRET}, **job, **brief)
    assert "warm=TEXT" in (tmp_path / "report.html").read_text()
    assert_has_none([SECRET], tmp_path / "styles", tmp_path / "report.html")


@pytest.fixture
def released(tmp_path):
    """A run whose refined vectors have their private facts in their own files."""
    return shutil.copytree(RELEASES / "8ef4c8f/finished", tmp_path / "run")


def test_a_stored_vector_loses_them_when_it_is_exported_or_saved(stylevec, released, tmp_path):
    style = StyleVector.load(file := released / "styles/refined/positive.safetensors")
    assert style.refining.request and style.refining.seen_prompts
    stylevec("export", file, "--model", MODEL, "--strength", 1, "--checkpoint", tmp_path / "checkpoint")
    replace(style, label="copy").save(tmp_path / "copy.safetensors")
    private = [style.refining.request, style.refining.seen_prompts.split()[0]]
    assert_has_none(private, tmp_path / "checkpoint", tmp_path / "copy.safetensors")


def test_a_stored_run_keeps_them_when_a_comparison_writes_its_vectors_again(released, brief):
    file = released / "styles/refined/positive.safetensors"
    before = StyleVector.load(file).refining
    api.compare(released, model=MODEL, **brief)
    with safe_open(file, "pt") as opened:
        assert "request" not in opened.metadata()
    assert api.aggregate(released).styles["refined"]["positive"].refining == before


def test_a_request_is_exported_if_the_user_asks_for_that(stylevec, released, tmp_path):
    style = StyleVector.load(file := released / "styles/refined/positive.safetensors")
    words = ["--model", MODEL, "--strength", 1, "--share-request"]
    stylevec("export", file, *words, "--checkpoint", tmp_path / "checkpoint")
    assert style.refining.request in (tmp_path / "checkpoint/README.md").read_text()


def test_an_export_has_no_fact_that_is_not_known_to_be_harmless(stylevec, small_run, tmp_path):
    style = StyleVector.load(small_run / "styles/trained/positive.safetensors")
    replace(style, extra={"text": SECRET}).save(tmp_path / "mine.safetensors")
    stylevec("export", tmp_path / "mine.safetensors", "--gguf", tmp_path / "out.gguf")
    assert_has_none([SECRET], tmp_path / "out.gguf")


def test_no_page_names_a_folder_or_has_a_request_in_a_runs_name(corpus_csv, model_dir, brief, tmp_path, monkeypatch):
    (home := tmp_path / SECRET).mkdir()
    (working := tmp_path / "a/b").mkdir(parents=True)
    monkeypatch.chdir(working)
    shutil.copy(corpus_csv, home / "rows.csv")
    (broken := home / "my model").mkdir()
    (broken / "config.json").write_text("{")
    grid = {"system": [f"{SECRET} speaks"], "model": [str(model_dir), str(broken)]}
    (home / "grid.toml").write_text("[grid]\n" + "\n".join(f"{key} = {json.dumps(x)}" for key, x in grid.items()))
    job = {"config": home / "grid.toml", "limit": 4, "methods": "activation", "out": home / "runs"}
    with pytest.raises(InputError, match="1 of the grid's 2"):
        api.run(f"../../{SECRET}/rows.csv", **job, **brief)

    study = api.results(home / "runs", out=working / "study")
    [report] = home.glob("runs/*/report.html")
    assert_has_none([SECRET, tmp_path.name], report, study.path)
    assert "./rows.csv" in report.read_text()
    [cause] = study.left_out.values()
    assert "./my model" in cause and str(escape(cause)) in (study.path / "study.html").read_text()
