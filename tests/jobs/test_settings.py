"""Flags, TOML files and keywords make the same settings."""

from itertools import chain
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jobs.cli import build_parser, parse
from jobs.settings import RunSettings, TrainSettings
from jobs.settings.config import OTHER_FLAGS, settings_from
from steering import InputError

WORDS = st.text("ab -=$'é", min_size=1, max_size=5).filter(lambda word: word != "--")
VALUES = {
    "data": st.lists(WORDS, max_size=2),
    "system": WORDS,
    "text_column": WORDS | st.integers(1, 3),
    "seed": st.integers(-5, 5),
    "layers": st.lists(st.integers(0, 9), min_size=1),
    "strengths": st.lists(st.floats(-3, 3).filter(bool), min_size=1),
    "shard": st.sampled_from(["0/2", (1, 3)]),
    "dtype": st.sampled_from(["auto", "bf16", "float16"]),
    "split_sentences": st.booleans(),
    "ask": st.dictionaries(st.sampled_from(["a", "-1"]), st.sampled_from(["Be glad.", "-x", "a=b"])),
    "prompts": st.lists(WORDS, max_size=2),
    "max_loss": st.floats(0.001, 100),
}


def typed(*words):
    return settings_from(RunSettings, **parse(["run", *map(str, words)]).given)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.fixed_dictionaries({"out": WORDS}, optional=VALUES))
def test_a_command_line_gives_its_settings_back(values):
    own = RunSettings(**values)
    assert typed(*list(chain(*own.command_line()))[1:]) == own


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_file_in_any_usual_encoding_equals_flags_and_keywords(encoding, tmp_path):
    text = 'out = "café"\r\nmax-chars = 50\r\nlayers = [2, 1]\r\nsystem = "It\u2019s très bien"\r\n'
    (tmp_path / "job.toml").write_bytes(text.encode(encoding))
    expected = RunSettings(out="café", max_chars=50, layers=[1, 2], system="It\u2019s très bien")
    assert typed("--config", tmp_path / "job.toml") == expected
    assert typed("--out", "café", "--max-chars", 50, "--layers", "1,2", "--system", expected.system) == expected


def test_a_flag_wins_over_the_file_even_at_its_default(tmp_path):
    (tmp_path / "job.toml").write_text('out = "a"\nmax-new-tokens = 9\ndtype = "bf16"\ndata = "x.csv"\ntop-k = 3')
    own = typed("--config", tmp_path / "job.toml", "--max-new-tokens", 128, "--dtype", "auto")
    assert own == RunSettings(out="a", data=["x.csv"], max_new_tokens=128)


def test_a_file_may_name_any_commands_flags():
    commands = build_parser()._actions[-1].choices
    actions = (action for command in commands.values() for action in command._actions)
    names = {(action.option_strings or [action.dest])[-1].lstrip("-").replace("-", "_") for action in actions}
    assert names == {*RunSettings.flags(), *OTHER_FLAGS}


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch, corpus_csv):
    monkeypatch.setenv("HOME", str(corpus_csv.parent))
    (tmp_path / "job.toml").write_text('out = "~/x"\nprompts = "~/p.txt"\ndata = "~/corpus.csv"\nmodel = "~"')
    own = typed("--config", tmp_path / "job.toml")
    assert (own.out, own.prompts, Path(own.model)) == (Path.home() / "x", (Path.home() / "p.txt",), Path.home())
    assert len(own.read_corpus().rows) == 96


@pytest.mark.parametrize("line", ["out = true", "out = []", 'out = ""', "model = {a = 1}", "zero3 = 1", "limit = 1.5"])
def test_a_value_of_the_wrong_type_is_refused(line, tmp_path):
    (tmp_path / "job.toml").write_text(line)
    with pytest.raises(InputError, match=f"bad value for {line.split()[0]}"):
        settings_from(TrainSettings, tmp_path / "job.toml")
