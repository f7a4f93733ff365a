"""Grids of runs, and the table of their results."""

import csv
import io
import re
import shutil
import signal

import pytest

from jobs import api
from jobs.settings import RunSettings
from jobs.settings.grid import grid_from
from steering import InputError
from tests.jobs.runs import contents, manifest
from tests.tiny import SENTENCES


@pytest.fixture
def config(model_dir, corpus_csv, brief, tmp_path):
    def write(grid):
        values = {"data": corpus_csv, "model": model_dir, "out": tmp_path / "grid", "limit": 8, **brief}
        top = "".join(f"{name} = '{value}'\n" for name, value in values.items())
        (tmp_path / "grid.toml").write_text(f"{top}[grid]\n{grid}")
        return tmp_path / "grid.toml"

    return write


def read_csv(text):
    return list(csv.DictReader(io.StringIO(text)))


def test_each_combination_is_a_run_and_the_same_command_resumes(config, stylevec, tmp_path):
    path = config("seed = [0, 1]\nlayers = [[1], [2, 1]]")
    stylevec("train", "--config", path, "--seed", 1)
    before = contents(tmp_path / "grid/layers-1_seed-1")
    assert "stylevec results" in stylevec("train", "--config", path).out

    runs = {run.parent.name: manifest(run.parent) for run in tmp_path.glob("grid/*/run.json")}
    assert {name: (own["layers"], own["seed"]) for name, own in runs.items()} == {
        "layers-1_seed-0": ([1], 0),
        "layers-1_seed-1": ([1], 1),
        "layers-1,2_seed-0": ([1, 2], 0),
        "layers-1,2_seed-1": ([1, 2], 1),
    }
    assert contents(tmp_path / "grid/layers-1_seed-1") == before


def test_a_run_that_fails_stops_no_other_and_is_marked(config, stylevec, tmp_path):
    outcome = stylevec("run", "--config", config("layers = [[9], [1]]\nmax-chars = [99]"), status=2)
    assert "1 of the grid's 2 runs failed" in outcome.err and "no layer 9" in outcome.err

    rows = read_csv(stylevec("results", tmp_path / "grid").out)
    assert list(rows[0])[:3] == ["run", "layers", "status"]
    assert {(row["layers"], row["status"]) for row in rows} == {("1", "finished"), ("9", "unfinished")}
    scored = {(row["method"], row["label"]): float(row["style"]) for row in rows if row["layers"] == "1"}
    comparison = api.compare(tmp_path / "grid/layers-1_max-chars-99", config=tmp_path / "grid.toml")
    expected = {(row.method, row.label): row.style for row in comparison.results if row.kind == "subjective"}
    assert {key: scored[key] for key in expected} == pytest.approx(expected, abs=1e-4)
    assert len(scored) == 2 * len(comparison.methods)


def test_any_folder_of_runs_has_results(small_run, stylevec, model_dir, corpus_csv, tmp_path):
    stylevec(
        "train",
        corpus_csv,
        "--model",
        model_dir,
        "--limit",
        24,
        "--seed",
        3,
        "--shard",
        "0/2",
        "--out",
        tmp_path / "=a/b",
    )
    (shutil.copytree(small_run, tmp_path / "broken") / "run.json").write_text("{")

    rows, table = read_csv(stylevec("results", tmp_path).out), api.results(tmp_path)
    assert list(table.columns) == list(rows[0]) and list(table.columns[:3]) == ["run", "seed", "status"]
    assert [(row["run"], row["seed"], row["status"], row["method"]) for row in rows if row["label"] != "negative"] == [
        ("'=a/b", "3", "unfinished", "trained"),
        ("broken", "", "unreadable", ""),
        *(("run", "0", "finished", method) for method in ("trained", "activation", "activation-matched")),
    ]
    assert table[table.run == "run"].sentences.tolist() == [12] * 6
    assert "There is no run" in stylevec("results", small_run / "styles", status=2).err


def test_names_are_safe_and_distinct_whatever_the_values(config, tmp_path):
    values = ["../../x", "a/b", "c/b", "A", "a", "", "$(rm) -rf", "x" * 300, "x" * 301]
    cells = grid_from(RunSettings, config(f"system = {values}\nmax-loss = [0.5, 0.50, 2]"))
    folders = [cell.settings.out for cell in cells]
    assert len({folder.name.casefold() for folder in folders}) == len(folders) == 2 * len(values)
    assert {folder.resolve().parent for folder in folders} == {tmp_path / "grid"}
    assert all(re.fullmatch(r"max-loss-(0\.5|2)_system-[\w.,-]{1,48}", folder.name) for folder in folders)


@pytest.mark.parametrize(
    ("grid", "message"),
    [
        ("seed = 1", "needs a list"),
        ("seed = []", "needs a list"),
        ("", "empty grid"),
        ("sede = [1]", "'sede'"),
        ("out = ['a', 'b']", "'out'"),
        ("limit = [4, 0]", "bad value for limit"),
        (f"seed = {list(range(20))}\nlimit = {list(range(1, 21))}", "400 runs, and the most is 256"),
    ],
)
def test_a_bad_grid_is_refused_before_any_run(grid, message, config, tmp_path):
    with pytest.raises(InputError, match=message):
        api.run(config=config(grid))
    assert not (tmp_path / "grid").exists()


def test_a_run_is_no_folder_for_a_grid(config, small_run):
    with pytest.raises(InputError, match="single run"):
        api.train(config=config("seed = [0]"), out=small_run)


def test_every_run_of_a_grid_gets_the_data_that_python_gave_even_from_an_iterator(config):
    runs = api.train(iter(SENTENCES[:6]), config=config("seed = [0, 1]"))
    assert [set(run.sentences().text) for run in runs] == [{text for text, _ in SENTENCES[:6]}] * 2


def test_compare_does_not_pass_over_a_grid_of_its_own_settings(config, small_run):
    with pytest.raises(InputError, match="varies system, so compare needs --system"):
        api.compare(small_run, config=config("system = ['a', 'b']"))


def test_results_show_what_a_run_has_become_and_pass_over_a_strangers_file(config, tmp_path):
    first, _ = api.train(config=config("limit = [4, 6]"))
    api.train(out=first, limit=10)
    (tmp_path / "grid.json").write_text("[1, 2]")
    assert set(api.results(tmp_path).limit) == {10, 6}


def test_a_run_that_kept_nothing_is_finished(model_dir, corpus_csv, tmp_path):
    api.train(corpus_csv, model=model_dir, out=tmp_path / "run", limit=4, max_steps=1, max_loss=1e-3)
    table = api.results(tmp_path)
    assert (set(table.status), set(table.kept)) == ({"finished"}, {0})


def test_results_tell_comparisons_apart_and_mark_one_that_was_cut_off(config, small_run, tmp_path, monkeypatch):
    settings, other = {"config": config("seed = [0]")}, shutil.copytree(small_run, tmp_path / "other")
    api.compare(small_run, **settings)
    api.compare(other, ask={"positive": "Smile."}, **settings)
    table = api.results(tmp_path)
    assert list(table.columns[:3]) == ["run", "ask", "status"] and set(table.status) == {"finished"}

    api.train(out=other, limit=30)
    api.activations(out=other)
    monkeypatch.setattr("jobs.compare.contest.evaluate", lambda *_: signal.default_int_handler(2, None))
    with pytest.raises(KeyboardInterrupt):
        api.compare(other, **settings)
    table = api.results(other)
    assert set(table.status) == {"unfinished"} and table.good.isna().all()
