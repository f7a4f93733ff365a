"""`results --out`: from a grid to a table and its figures."""

import csv
import json
import shutil
import subprocess
from pathlib import Path
from statistics import fmean, stdev
from urllib.parse import unquote, urlparse

import numpy as np
import pytest
import torch

from jobs import api
from jobs.compare.figures import draw_figures
from jobs.study.summary import MethodSummary, StudyCondition, verdict
from jobs.work.grid import failure_file
from steering import InputError
from steering.evaluation.answering import Answerer
from tests.jobs.compare.conftest import read_json
from tests.jobs.compare.test_page import texts
from tests.jobs.runs import contents, styles
from tests.tiny import SENTENCES, save, tiny_lm, write_csv

WARM, COLD = "50% & $x_1^2$ \\input{a} <b>", "=1+1 #~"


@pytest.fixture(scope="module")
def grid(tmp_path_factory, model_dir, brief):
    """Two layers and one that the model lacks, with two seeds. `answered` has each run's unsteered questions."""
    folder, answered, answer = tmp_path_factory.mktemp("study"), [], Answerer._answer
    data = write_csv(folder / "data.csv", [(text, WARM if label == "positive" else COLD) for text, label in SENTENCES])
    (folder / "prompts.txt").write_text("\n".join(text for text, _ in SENTENCES[:18:2]))
    (folder / "grid.toml").write_text("[grid]\nlayers = [[1], [3], [9]]\nseed = [0, 1]")

    def counting(self, questions):
        answered.extend(key for key, own in questions.items() if not own.vector.any())
        answer(self, questions)

    settings = {**brief, "prompts": folder / "prompts.txt", "limit": 12, "max_loss": 500, "max_steps": 3}
    with pytest.MonkeyPatch.context() as patch, pytest.raises(InputError, match="2 of the grid's 6 runs failed"):
        patch.setattr(Answerer, "_answer", counting)
        methods = "trained,activation,prompted"
        api.run(data, config=folder / "grid.toml", out=folder / "grid", model=model_dir, methods=methods, **settings)
    (folder / "answered.json").write_text(json.dumps(answered))
    return folder / "grid"


@pytest.fixture(scope="module")
def study(grid):
    return api.results(grid, out=grid.parent / "the study")


def read_summary(folder):
    with (folder / "summary.csv").open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def test_a_grid_answers_each_unsteered_and_asked_question_once(grid):
    answered = json.loads((grid.parent / "answered.json").read_text())
    assert len(answered) == len(set(answered)) > 9


def test_the_summary_has_each_settings_mean_spread_and_cosine_over_its_seeds(grid, study):
    rows = read_summary(study.path)
    assert list(rows[0])[:4] == ["layers", "method", "label", "seeds"] and len(rows) == len(study.summary)
    assert {(row["layers"], row["label"], row["seeds"]) for row in rows} == {
        (layer, label, "2") for layer in "13" for label in (WARM, f"'{COLD}")
    }
    for row in study.summary.query("method in ('trained', 'activation')").itertuples():
        runs = [grid / f"layers-{row.layers}_seed-{seed}" for seed in (0, 1)]
        results = (own for run in runs for own in read_json(run)["results"])
        good = [own["good"] for own in results if (own["method"], own["label"]) == (row.method, row.label)]
        first, second = (styles(run, row.method)[row.label][0].flatten() for run in runs)
        assert (row.good, row.good_sd) == pytest.approx((fmean(good), stdev(good)), abs=1e-4)
        assert row.good_low <= row.good < row.good_high or row.good == 1
        assert row.seed_cosine == pytest.approx(torch.cosine_similarity(first, second, 0).item(), abs=1e-5)


def test_the_command_writes_the_same_and_names_the_failed_runs(grid, study, stylevec, tmp_path):
    said = stylevec("results", grid, "--out", tmp_path).out
    assert said.startswith("The best is") and "layers-9_seed-1: failed: There is no layer 9" in said
    assert read_summary(tmp_path) == read_summary(study.path)
    assert (tmp_path / "figures/good-by-layers.pdf").read_bytes().startswith(b"%PDF")


@pytest.mark.parametrize("width", [1280, 360])
def test_the_page_begins_with_the_verdict_and_its_links_lead_to_files(study, browser, width):
    metrics = {"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": False}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)
    browser.get((study.path / "study.html").as_uri())
    links = browser.execute_script("return [...document.querySelectorAll('main a')].map(a => a.href)")
    files = [Path(unquote(urlparse(link).path)) for link in links]

    assert texts(browser, "#verdict article p") == study.verdicts and WARM in texts(browser, "#table bdi")
    assert browser.execute_script("return [...document.images].map(image => image.naturalWidth > 0)") == [True]
    assert browser.execute_script("return document.documentElement.scrollWidth") <= width
    assert all(map(Path.exists, files)) and sum(own.name == "report.html" for own in files) == 4
    assert len(texts(browser, "#runs .failed")) == 2 and browser.get_log("browser") == []


def test_users_text_is_escaped_for_latex(study):
    table = (study.path / "summary.tex").read_text()
    assert r"50\% \& \$x\_1\textasciicircum{}2\$ \textbackslash{}input\{a\} \textless{}b\textgreater{}" in table


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is not on the PATH")
def test_the_table_compiles(study, tmp_path):
    shutil.copy(study.path / "summary.tex", tmp_path)
    (tmp_path / "paper.tex").write_text(
        r"\documentclass{article}\usepackage{booktabs}\begin{document}\input{summary}\end{document}"
    )
    ended = subprocess.run(["pdflatex", "-interaction=nonstopmode", "paper"], cwd=tmp_path, capture_output=True)
    assert ended.returncode == 0, ended.stdout


def test_runs_that_were_judged_differently_or_are_copies_are_not_averaged(grid, brief, tmp_path):
    for name, source in {"a": "layers-1_seed-0", "b": "layers-1_seed-1", "c": "layers-1_seed-0"}.items():
        shutil.copytree(grid / source, tmp_path / "runs" / name)
    settings = {**brief, "prompts": grid.parent / "prompts.txt", "max_new_tokens": 3}
    api.compare(tmp_path / "runs/b", methods="trained,activation,prompted", **settings)
    study = api.results(tmp_path / "runs", out=tmp_path / "study")

    assert len(study.verdicts) == 2 and set(study.summary["seeds"]) == {1}
    assert set(study.summary["judging"]) == {1, 2} and study.left_out == {"c": "has the setting and the seed of a"}


def test_judges_that_were_fitted_on_rows_by_different_models_are_not_ranked_together(model_dir, brief, tmp_path):
    for depth in (1, 2):
        model = save(tiny_lm(num_hidden_layers=depth + 1), tmp_path / f"model-{depth}")
        settings = {"limit": 8, "methods": "activation", **brief}
        api.run(
            describe="pirate=Talk like a pirate.", model=model, layers=0, out=tmp_path / f"runs/{depth}", **settings
        )
    assert len(api.results(tmp_path / "runs", out=tmp_path / "study").verdicts) == 2


def test_a_run_that_failed_after_its_training_is_listed_with_the_cause(small_run, tmp_path):
    failure_file(shutil.copytree(small_run, tmp_path / "runs/a")).write_text("out of memory")
    study = api.results(tmp_path / "runs", out=tmp_path / "study")
    assert study.left_out == {"a": "failed: out of memory"} and set(study.runs["status"]) == {"unfinished"}


def test_paths_tell_settings_apart_by_their_last_names_and_not_by_their_spelling(model_dir, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_csv(tmp_path / "data.csv")
    for name in ("base", "tuned"):
        model = shutil.copytree(model_dir, tmp_path / name / "final")
        for seed, data in enumerate(["data.csv", "./data.csv"]):
            api.activations(data, model=model, seed=seed, limit=4, out=f"runs/{name}-{seed}")
    study = api.results("runs", out="study")

    assert set(study.summary["model"]) == {"./base/final", "./tuned/final"} and set(study.summary["seeds"]) == {2}
    assert "./tuned/final" in (tmp_path / "study/summary.tex").read_text()


def test_a_new_study_removes_only_the_figures_of_the_last_one(study, small_run, tmp_path):
    out = shutil.copytree(study.path, tmp_path / "study")
    (out / "figures/good-by-layers-crop.pdf").touch()
    api.results(small_run, out=out)
    assert [own.name for own in out.glob("figures/*")] == ["good-by-layers-crop.pdf"]


@pytest.mark.parametrize(
    ("title", "form", "warns"), [("丁寧", "pdf", True), ("丁寧", "svg", False), ("é", "pdf", False)]
)
def test_letters_that_a_pdf_lacks_get_a_warning(caplog, title, form, warns):
    draw_figures([lambda axes: axes.set_title(title)], [1], form)
    assert ("its font lacks" in caplog.text) is warns


def test_a_study_needs_no_comparison_and_replaces_only_a_study(small_run, stylevec, tmp_path):
    for _ in range(2):
        study = api.results(small_run, out=tmp_path / "study")
    assert study.verdicts == [] and study.summary["good"].isna().all() and study.summary["sentences"].min() > 0
    (tmp_path / "summary.csv").write_text("my own")
    assert "Move that file away" in stylevec("results", small_run, "--out", tmp_path, status=2).err
    assert "is a run" in stylevec("results", small_run, "--out", small_run, status=2).err
    assert (tmp_path / "summary.csv").read_text() == "my own"
    assert "is a file" in stylevec("results", small_run, "--out", tmp_path / "summary.csv", status=2).err


@pytest.mark.parametrize("has_study", [False, True])
@pytest.mark.parametrize("names", [["study.html", "summary.tex"], ["summary.tex"]])
def test_a_study_replaces_no_file_that_the_user_wrote_or_edited(stylevec, small_run, tmp_path, has_study, names):
    paper = tmp_path / "paper"
    paper.mkdir()
    if has_study:
        stylevec("results", small_run, "--out", paper)
    for name in names:
        (paper / name).write_text("my own")
    before = contents(paper)

    assert names[0] in stylevec("results", small_run, "--out", paper, status=2).err
    assert contents(paper) == before


@pytest.mark.parametrize(
    ("best", "rival", "outcome"),
    [
        ((22, 23, 22), (6, 5, 7), "more than noise"),
        ((14, 15, 14), (13, 14, 12), "within noise"),
        ((24, 24, 4), (9, 9, 9), "within noise"),
    ],
    ids=["clear", "close", "unsteady"],
)
def test_a_lead_must_pass_the_noise_of_both_prompts_and_seeds(best, rival, outcome):
    def entry(layer, counts):
        setting = StudyCondition(
            {"layers": layer}, 1, {}, [{("trained", "a"): np.arange(24) < count} for count in counts]
        )
        return MethodSummary(setting, "trained", setting.good("trained", ["a"]))

    text = verdict([entry(1, best), entry(2, rival)])
    assert text.startswith("The best is the trained vector with layers 1") and f"with layers 2, is {outcome}" in text
