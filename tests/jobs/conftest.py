import os
import shutil

import pytest
from selenium import webdriver

from jobs.cli import main
from tests.jobs import processes
from tests.tiny import save, tiny_lm

BROWSER_FLAGS = "headless disable-gpu disable-quic no-first-run"
BROWSER_FLAGS += " disable-background-networking disable-component-update"


@pytest.fixture(scope="module")
def browser():
    if not (shutil.which("chromium") and shutil.which("chromedriver")):
        pytest.skip("chromium and chromedriver are not on the PATH")
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    for flag in BROWSER_FLAGS.split() + ["no-sandbox"] * (os.geteuid() == 0):
        options.add_argument(f"--{flag}")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as browser:
        yield browser


@pytest.fixture(scope="session")
def _finished(model_dir, corpus_csv, tmp_path_factory):
    out = str(tmp_path_factory.mktemp("finished") / "run")
    assert (
        main(["train", str(corpus_csv), "--model", str(model_dir), "--limit", "24", "--device", "cpu", "--out", out])
        == 0
    )
    assert main(["activations", "--device", "cpu", "--out", out]) == 0
    return out


@pytest.fixture
def small_run(_finished, tmp_path):
    """A test's own copy of a run of 24 sentences, trained and recorded."""
    return shutil.copytree(_finished, tmp_path / "run")


@pytest.fixture
def start(tmp_path):
    """Starts a `Process`, which ends with the test at the latest."""
    started = []

    def one(*words, **options):
        started.append(processes.Process(tmp_path / f"process-{len(started)}.log", *words, **options))
        return started[-1]

    yield one
    for process in started:
        process.close()


@pytest.fixture(autouse=True)
def few_resamples(monkeypatch):
    """The probes' intervals would take a third of a tiny comparison. tests/steering checks them."""
    monkeypatch.setattr("steering.evaluation.probes.RESAMPLES", 10)


@pytest.fixture(scope="session")
def whole_job(corpus_csv, briefly, tmp_path_factory):
    """The words of a `run` with every stage. Refining decodes thousands of tokens, so the model has two blocks."""
    model = save(tiny_lm(num_hidden_layers=2), tmp_path_factory.mktemp("two-blocks"))
    job = [corpus_csv, "--model", model, "--layers", 0, "--limit", 8, "--max-loss", 1000, "--device", "cpu"]
    return [str(word) for word in (*job, *briefly)]


@pytest.fixture(scope="session")
def whole_run(whole_job, tmp_path_factory):
    """What one unbroken worker makes of that. Not to be changed."""
    run = tmp_path_factory.mktemp("whole") / "run"
    assert main(["run", *whole_job, "--out", str(run)]) == 0
    return run
