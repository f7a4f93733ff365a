import csv
import json
import shutil

import pytest

from jobs.cli import main
from tests.tiny import SENTENCES, write_csv

# Each is markup, mathematics, a formula or a path to something.
WARM, COLD = "$\\frac{$</script><img src=x onerror=alert(1)>", "=1+1/../cold"
PROMPTS = {
    "subjective": ["<b>the soup</b>", "=SUM(A1)", "our room was", "my coat", "the band was", "a day out"],
    "factual": ["the old road", "her talk was", "@this film"],
}


def succeed(*words):
    assert main([str(word) for word in words]) == 0


def read_json(run):
    return json.loads((run / "compare.json").read_text(), parse_constant=pytest.fail)


def read_answers(run):
    with (run / "answers.csv").open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


@pytest.fixture(scope="session")
def quick(tmp_path_factory, model_dir):
    """Flags for a small comparison, in which the tiny model embeds too. Its answers differ on a GPU."""
    folder = tmp_path_factory.mktemp("prompts")
    for kind, prompts in PROMPTS.items():
        (folder / f"{kind}.txt").write_text("\n".join(prompts))
    return ["--prompts", folder, "--embedding-model", model_dir, "--max-new-tokens", 5, "--device", "cpu"]


@pytest.fixture(scope="session")
def compared(tmp_path_factory, model_dir, quick):
    """What `stylevec run` makes of awkward labels. Not to be changed."""
    folder = tmp_path_factory.mktemp("compared")
    data = write_csv(folder / "data.csv", [(text, WARM if label == "positive" else COLD) for text, label in SENTENCES])
    job = ["--model", model_dir, "--limit", 24, "--max-loss", 12, "--no-refine"]
    succeed("run", data, "--out", folder / "run", *job, *quick)
    return folder / "run"


@pytest.fixture
def run(compared, tmp_path):
    """A copy to change."""
    return shutil.copytree(compared, tmp_path / "run")
