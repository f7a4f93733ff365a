import json
import os
import subprocess
import sys

import pytest

from jobs.cli import main
from tests.jobs.corpus.files import HEADER, ROWS, delimited, parquet, read, table, workbook, write

SUMMARY = """\
Read a.csv (semicolon-separated, UTF-16, header in line 1, text in column "Review", label in column "Style")
Skipped 1 row: no label (a.csv, line 5: "Hm.")

3 rows in 2 classes. Lengths are in characters.

  class      rows  shortest    median   longest
  glad          2         4         4         7
  sad           1         5         5         5

The first rows in sample order:

"""


def python(*argv, **keywords):
    return subprocess.run([sys.executable, *argv], capture_output=True, check=True, **keywords).stdout


def test_the_summary_shows_what_was_understood(capsys):
    write("a.csv", "Review;Style\nHooray!;glad\nYes!;glad\nAlas.;sad\nHm.;\n".encode("utf-16"))
    assert main(["data", "a.csv"]) == 0
    out = capsys.readouterr().out
    assert out.startswith(SUMMARY)
    assert sorted(out.splitlines()[-3:]) == ["  glad   Hooray!", "  glad   Yes!", "  sad    Alas."]


def test_json_lines_are_the_selected_rows_and_nothing_else(capsys):
    assert main(["data", table([*ROWS, ("", "x")]), "--jsonl", "--limit", "2", "--max-chars", "33"]) == 0
    rows = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert [row["label"] for row in rows] == ["negative", "positive"]
    known = [{"id": row.id, "text": row.text, "label": row.label} for row in read("a.csv").rows[:3]]
    assert all(row in known for row in rows)


@pytest.mark.parametrize("flags", [[], ["--jsonl"], ["--classes", "none"]])
def test_control_characters_never_reach_the_terminal(capsys, flags):
    name = write("a\x1b.csv", delimited([HEADER, ("some \x1b[2J cleared \x9b text \u202e here", "the \x07 bell")]))
    main(["data", name, *flags])
    shown = "".join(capsys.readouterr()) + read(name).brief()
    assert "bell" in shown
    assert shown.replace("\n", "").isprintable()


def test_a_selection_that_leaves_nothing_is_refused(capsys):
    assert main(["data", table(ROWS), "--max-chars", "5"]) == 2
    assert "Raise --max-chars above 21" in capsys.readouterr().err


@pytest.mark.parametrize("flags", [["--limit", "0"], ["--max-chars", "-3"], ["--seed", "x"], ["--encoding", "zip"]])
def test_a_senseless_flag_is_refused(capsys, flags):
    with pytest.raises(SystemExit, match="2"):
        main(["data", *flags])
    assert flags[1] in capsys.readouterr().err


def test_a_pipe_is_read_and_an_ascii_locale_loses_nothing():
    ascii_locale = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    piped = {"input": "text,label\nCafé,a\n".encode(), "env": ascii_locale}
    assert "Café".encode() in python("-m", "jobs", "data", "/dev/stdin", "--jsonl", **piped)
    assert b"Caf\\xe9" in python("-m", "jobs", "data", "/dev/stdin", **piped)


def test_reading_files_imports_neither_torch_nor_datasets():
    files = [table(ROWS), workbook(data=[HEADER, *ROWS]), parquet({"text": ["fine"], "label": ["a"]})]
    script = "import sys, jobs.cli; print(jobs.cli.main(), {'torch', 'datasets'} & set(sys.modules))"
    assert python("-c", script, "data", *files).splitlines()[-1] == b"0 set()"
