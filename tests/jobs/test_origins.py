"""Why a run's vectors are what they are, and how the run was made."""

import html
import re
import shlex
import shutil

import pytest
import torch
import transformers

from jobs import __version__, api
from jobs.run import history, influence
from jobs.run.folder import Run
from jobs.sharing import shared_message
from tests.jobs.runs import contents, styles
from tests.tiny import SENTENCES, write_csv


def test_influences_add_up_to_each_style_vector(small_run):
    table = api.train(out=small_run).sentences(vectors=True).query("kept")
    vectors = torch.stack([torch.tensor(own) for own in table["vector"]]).flatten(1)
    for label, (style, _) in styles(small_run, "trained").items():
        own = torch.tensor((table["label"] == label).to_numpy())
        terms = (vectors[own] - vectors.mean(0)) * len(own) / (own.sum() * (~own).sum())
        torch.testing.assert_close(terms.sum(0), style.flatten(), atol=1e-3, rtol=1e-3)
        shares = terms @ style.flatten() / style.square().sum()
        assert table["influence"][own.numpy()].tolist() == pytest.approx(shares.tolist(), abs=1e-4)


def test_a_sentence_that_is_not_kept_or_is_past_the_sample_has_none(small_run, monkeypatch):
    whole = api.aggregate(small_run, max_loss=api.train(out=small_run).sentences()["loss"].median()).sentences()
    assert (whole["influence"].notna() == whole["kept"]).all() and not whole["kept"].all()
    monkeypatch.setattr(influence, "MOST_SENTENCES", 4)
    assert (
        api.aggregate(small_run).sentences()["influence"].dropna().tolist() == whole["influence"].dropna().tolist()[:4]
    )


def test_a_mislabelled_sentence_pushes_least_and_the_report_shows_it(model_dir, brief, tmp_path):
    rows = [(f"<i> {text} {'yes' if label == 'positive' else 'no'}", label) for text, label in SENTENCES[:30]]
    run = api.run(
        [*rows, ("<i> the soup was awful no", "positive")], out=tmp_path, model=model_dir, methods="activation", **brief
    )
    last = [own.text for own in run.comparison.influences if own.label == "positive"][-1]
    page = (tmp_path / "report.html").read_text()

    assert last == "<i> the soup was awful no"
    assert "&lt;i&gt; the soup was awful no" in page and "DATA was in memory" in page


def test_each_command_that_changes_a_run_is_recorded_and_the_reports_commands_repeat_it(
    stylevec, model_dir, briefly, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    write_csv(tmp_path / "my data.csv")
    train = ["train", "my data.csv", "--model", model_dir, "--out", "run", "--seed", 3, "--max-steps", 3]
    monkeypatch.setenv("SLURM_JOB_ID", "41")
    stylevec(*train, "--limit", 6, "--max-loss", 400, "--batch-tokens", 4000)
    monkeypatch.delenv("SLURM_JOB_ID")
    before = contents(tmp_path)
    stylevec("train", "--out", "run")
    stylevec("aggregate", "run")
    stylevec("train", "--out", "run", "--seed", 4, status=2)
    assert contents(tmp_path) == before
    stylevec("train", "--out", "run", "--limit", 10)
    stylevec("aggregate", "run", "--max-loss", 300)
    stylevec("compare", "run", *briefly)

    commands = api.aggregate("run").history
    assert [(own.words[1], own.slurm_job) for own in commands] == [
        ("train", "41"),
        ("train", None),
        ("aggregate", None),
        ("compare", None),
    ]
    versions = {"stylevec": __version__, "torch": torch.__version__, "transformers": transformers.__version__}
    assert commands[0].device.startswith("cpu (") and all(
        versions[name].startswith(x) for name, x in commands[0].versions.items()
    )

    page = (tmp_path / "run/report.html").read_text()
    assert "SLURM job 41" in page and str(model_dir.parent) not in page
    for path in (model_dir, *briefly[1:4:2]):  # the page has only their last names
        (tmp_path / path.name).symlink_to(path)
    for line in html.unescape(re.search(r"To repeat it.*?<code>(.*?)</code>", page, re.DOTALL)[1]).splitlines():
        stylevec(*shlex.split(line)[1:])
    for label, (vector, metadata) in styles(tmp_path / "run", "trained").items():
        again, facts = styles(tmp_path / "NEW_RUN", "trained")[label]
        assert torch.allclose(vector, again, atol=1e-3) and (facts["max_loss"], facts["count"]) == (
            metadata["max_loss"],
            "5",
        )


def test_the_repeat_has_the_last_names_of_paths_no_request_and_a_change_of_settings(
    model_dir, corpus_csv, brief, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(model_dir, "models/base/final")
    api.train(corpus_csv, model="models/base/final", out="run", limit=4, max_loss=500, max_steps=2)
    api.train(out="run", max_steps=9)  # every sentence is done
    api.compare("run", contrast={"positive": "/smile"}, **brief)
    first, second, third = map(shlex.join, history.to_repeat(Run.open(tmp_path / "run")))

    assert "--model ./final " in first and f"train ./{corpus_csv.name}" in first
    assert "--max-steps 9" in second and "--contrast positive=TEXT" in third and "--facts ./facts.csv" in third


@pytest.mark.parametrize(
    ("text", "shared"),
    [
        ("No such file: /home/a b/data/x.csv. Check it.", "No such file: ./x.csv. Check it."),
        ("data yelp:/srv/yelp, model /srv/models/m", "data yelp:./yelp, model ./m"),
        ("See https://example.org/a/b.", "See https://example.org/a/b."),
        ("org/model and/or runs/a", "org/model and/or runs/a"),
    ],
)
def test_a_shared_page_has_only_the_last_name_of_a_path(text, shared):
    assert shared_message(text, ["/home/a b/data/x.csv"]) == shared
