"""Exit status 0 means done, whatever becomes of standard output and standard error."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

COMMAND = [sys.executable, "-m", "jobs"]


@pytest.fixture
def closed_pipe():
    reading, writing = os.pipe()
    os.close(reading)
    yield writing
    os.close(writing)


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="there is no device that is always full")
@pytest.mark.parametrize("words", [["--help"], ["data"], ["data", "--jsonl"]])
def test_a_full_disk_under_standard_output_is_named(words):
    with Path("/dev/full").open("w") as full:
        ended = subprocess.run([*COMMAND, *words], stdout=full, stderr=subprocess.PIPE, text=True)
    assert (ended.returncode, ended.stderr) == (2, "error: Cannot write to standard output: No space left on device.\n")


def test_a_reader_that_has_seen_enough_is_no_error(closed_pipe):
    ended = subprocess.run([*COMMAND, "data", "--jsonl"], stdout=closed_pipe, stderr=subprocess.PIPE)
    assert (ended.returncode, ended.stderr) == (0, b"")


def test_training_finishes_when_its_log_has_no_reader(closed_pipe, model_dir, corpus_csv, tmp_path):
    words = ["train", corpus_csv, "--model", model_dir, "--limit", "8", "--out", tmp_path]
    assert subprocess.run([*COMMAND, *words], stdout=closed_pipe, stderr=closed_pipe).returncode == 0
    assert (tmp_path / "styles/trained/positive.safetensors").exists()


def test_a_refusal_keeps_its_status_with_no_reader(closed_pipe):
    assert subprocess.run([*COMMAND, "status", "nowhere"], stderr=closed_pipe).returncode == 2


def test_ctrl_c_that_also_ends_the_logs_reader_is_a_stop(model_dir, corpus_csv, tmp_path):
    words = ["train", corpus_csv, "--model", model_dir, "--recipe", "paper", "--batch-tokens", "8", "--out", tmp_path]
    with subprocess.Popen([*COMMAND, *words], stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
        next(line for line in process.stdout if line.startswith(b"Training"))
        process.stdout.close()
        process.send_signal(signal.SIGINT)
    assert process.returncode == 75


def test_streams_that_were_closed_beforehand_are_no_error():
    assert subprocess.run(["sh", "-c", '"$@" >&- 2>&-', "sh", *COMMAND, "data"]).returncode == 0
