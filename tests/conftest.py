import gc
import os
import tempfile
from pathlib import Path
from typing import NamedTuple

import pytest

from jobs.cli import main
from jobs.settings.base import flag_name
from tests import brief_recipe


def pytest_configure():
    os.environ["HF_ASSETS_CACHE"] = str(Path(tempfile.gettempdir(), "stylevec-tests"))  # for notes of models' folders
    brief_recipe.use(brief_recipe.BRIEF)


def pytest_collection_finish():
    gc.freeze()  # or each collection of garbage would walk all of torch and transformers


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture(scope="session")
def data_dir():
    """The folder with the paper's corpora."""
    if not os.environ.get("STYLEVEC_DATA"):
        pytest.skip("STYLEVEC_DATA does not name the folder of corpora")
    return Path(os.environ["STYLEVEC_DATA"])


@pytest.fixture
def stylevec(capsys):
    """Runs the command in this process. It must end with `status`."""

    def run(*words, status=0):
        capsys.readouterr()
        try:
            code = main([str(word) for word in words])
        except SystemExit as stop:  # argparse's way out
            code = stop.code
        outcome = Outcome(code, *capsys.readouterr())
        assert code == status, outcome.err
        return outcome

    return run


@pytest.fixture
def lm():
    from tests.tiny import tiny_lm

    return tiny_lm()


@pytest.fixture(scope="session")
def model_dir(tmp_path_factory):
    """A tiny Llama on disk."""
    from tests.tiny import save, tiny_lm

    return save(tiny_lm(), tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="session")
def corpus_csv(tmp_path_factory):
    """The 96 sentences of `tests.tiny`."""
    from tests.tiny import write_csv

    return write_csv(tmp_path_factory.mktemp("corpus") / "corpus.csv")


@pytest.fixture(scope="session")
def brief(model_dir, tmp_path_factory):
    """Keywords for the least comparison, in which the tiny model embeds too."""
    folder = tmp_path_factory.mktemp("brief")
    (folder / "subjective.txt").write_text("the soup\nour room\nher talk")
    (folder / "facts.csv").write_text("question,answer\nWho wrote Macbeth?,Shakespeare")
    files = {"prompts": folder / "subjective.txt", "facts": folder / "facts.csv", "embedding_model": model_dir}
    return {**files, "strengths": 1, "max_new_tokens": 2}


@pytest.fixture(scope="session")
def briefly(brief):
    """The same as flags."""
    return [word for name, value in brief.items() for word in (flag_name(name), value)]
