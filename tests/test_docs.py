"""The manual's examples run, and its flags, names and links exist. This is the promise to programs that follow it."""

import inspect
import json
import re
import shlex
from dataclasses import replace
from pathlib import Path

import pytest

import steering
import trainer
from jobs.cli import build_parser, parse
from jobs.settings import DEFAULT_MODEL
from steering.evaluation import EMBEDDING_MODEL
from tests.tiny import SENTENCES, save, tiny_lm, write_csv

ROOT = Path(__file__).parents[1]
MANUAL = ["README.md", *sorted(f"docs/{page.name}" for page in ROOT.glob("docs/*.md"))]
OTHER_PROGRAMS_FLAGS = {
    "--cpus-per-task",
    "--export",
    "--nv",
    "--gpus-per-task",
    "--gpus-per-socket",
    "--tres-per-task",
    "--signals-to-handle",
}


def blocks(page, language):
    return re.findall(rf"```(?:{language})\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def commands(page):
    lines = (
        line.removeprefix("$ ")
        for block in blocks(page, "sh|console")
        for line in block.replace("\\\n", "").splitlines()
    )
    return [shlex.split(line.partition(" > ")[0], comments=True)[1:] for line in lines if line.startswith("stylevec ")]


@pytest.fixture
def as_defaults(tmp_path, monkeypatch):
    """Makes a model the default one, since a folder of a model's name is preferred to the hub."""
    monkeypatch.chdir(tmp_path)

    def link(folder):
        for name in map(Path, (DEFAULT_MODEL, EMBEDDING_MODEL)):
            name.parent.mkdir()
            name.symlink_to(folder)

    return link


def run_examples(page):
    exec("\n".join(blocks(page, "python")), names := {})
    return names


def test_the_readmes_python_example_runs_on_the_real_model(capsys):
    assert run_examples("README.md")["styles"].keys() == {"warm", "cold"}
    assert capsys.readouterr().out.strip()


def test_the_python_examples_run(as_defaults, tmp_path):
    steerable_to_english = tiny_lm(hidden_size=512, num_hidden_layers=4, initializer_range=0.2)
    as_defaults(save(steerable_to_english, tmp_path / "model"))
    names = run_examples("docs/api.md")
    assert names["styles"].keys() == {"warm", "cold"} and names["style"].method == "combined"
    usable = replace(names["lively"], usable=True, recommended_strength=1.0)  # A random model's is so only by chance.
    usable.save("runs/reviews/styles/refined/positive.safetensors")
    assert run_examples("docs/deployment.md")["style"].method == "refined"


@pytest.mark.parametrize("page", ["README.md", "docs/getting-started.md"])
def test_the_first_commands_run(page, stylevec, as_defaults, model_dir, briefly):
    as_defaults(model_dir)
    write_csv(Path("reviews.csv"), SENTENCES[:24])
    Path("HuggingFaceTB/SmolLM2-1.7B-Instruct").symlink_to(model_dir)
    replies = [
        {"prompt": f"Review number {number}?", "response": text} for number, (text, _) in enumerate(SENTENCES[:24])
    ]
    Path("replies.jsonl").write_text("\n".join(map(json.dumps, replies)))
    outputs = [stylevec(*words, *briefly * (words[0] in ("run", "compare"))).out for words in commands(page)]
    assert len(outputs) > 2 and all(outputs)


def test_every_command_is_understood():
    found = [words for page in MANUAL for words in commands(page)]
    found += [words[words.index("--") + 1 :] for words in found if words[0] == "submit"]
    assert len(found) > 20
    assert [parse(words).command for words in found] == [words[0] for words in found]


def test_every_flag_exists():
    parsers = build_parser()._actions[-1].choices.values()
    known = {flag for parser in parsers for action in parser._actions for flag in action.option_strings}
    shown = {flag for page in MANUAL for flag in re.findall(r"(?<=[\s(]`)--[\w-]+", (ROOT / page).read_text())}
    assert len(shown) > 50
    assert shown - known == OTHER_PROGRAMS_FLAGS


def test_every_signature_has_the_arguments_that_are_shown():
    shown = re.findall(r"`(steering|trainer)\.(\w+)\((.*?)\)`", (ROOT / "docs/api.md").read_text())
    assert len(shown) > 5
    for package, name, arguments in shown:
        parameters = inspect.signature(getattr({"steering": steering, "trainer": trainer}[package], name)).parameters
        assert (names := re.findall(r"\w+", arguments)) == list(parameters)[: len(names)]


@pytest.mark.parametrize("page", [*MANUAL, "CHANGELOG.md", "DEVELOPERS.md"])
def test_links_lead_to_files_and_headings(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", (ROOT / page).read_text()):
        file = (ROOT / page).parent / target if target else ROOT / page
        assert file.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
