"""The manual's examples run, and its links lead somewhere."""

import re
import shlex
from pathlib import Path

import pytest

from jobs.settings import DEFAULT_MODEL
from tests.tiny import SENTENCES, write_csv

ROOT = Path(__file__).parents[1]


def blocks(page, language):
    found = re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert found
    return found


@pytest.mark.parametrize("page", ["README.md", "docs/api.md"])
def test_the_python_examples_run_on_the_real_model(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    names = {}
    exec("\n".join(blocks(page, "python")), names)
    assert names["styles"].keys() == {"warm", "cold"}
    assert capsys.readouterr().out.strip()


@pytest.mark.parametrize("page", ["README.md", "docs/getting-started.md"])
def test_the_commands_run(page, stylevec, model_dir, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # A folder of the default model's name is preferred to the hub, which keeps this quick.
    Path(DEFAULT_MODEL).parent.mkdir()
    Path(DEFAULT_MODEL).symlink_to(model_dir)
    write_csv(tmp_path / "reviews.csv", SENTENCES[:24])
    lines = [line for block in blocks(page, "sh") for line in block.splitlines() if line.startswith("stylevec ")]
    assert lines
    for line in lines:
        assert stylevec(*shlex.split(line, comments=True)[1:]).out


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        file = page.parent / target if target else page
        assert file.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
