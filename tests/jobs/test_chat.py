import io
import os
import pty
import subprocess
import sys

import pytest

import steering
from steering import StyleVector


@pytest.fixture
def vector(small_run):
    return small_run / "styles/trained/positive.safetensors"


@pytest.fixture
def chat(stylevec, vector, monkeypatch):
    def talk(typed, status=0):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(typed)))
        return stylevec("chat", "--vector", vector, "--max-new-tokens", 6, "--device", "cpu", status=status)

    return talk


def test_a_piped_conversation_keeps_its_history_and_changes_its_strength(chat, vector, model_dir):
    lm, style = steering.load(model_dir, device="cpu"), StyleVector.load(vector)

    def answer(strength, *texts):
        messages = [{"role": ("user", "assistant")[n % 2], "content": text.strip()} for n, text in enumerate(texts)]
        with style.apply(lm.model, strength):
            return steering.generate(lm, messages, max_new_tokens=6)

    expected = [first := answer(1, "hi"), answer(-6, "hi", first, "and?"), answer(-6, "/x")]
    assert expected[1] not in (answer(1, "hi", first, "and?"), answer(-6, "and?"))
    typed = "hi\r\n\r\n/strength -6\r\nand?\r\n/reset\r\n//x\r\n/quit\r\nunread".encode("utf-8-sig")
    assert chat(typed).out == "".join(f"{text}\n" for text in expected)


@pytest.mark.parametrize(
    ("typed", "cause"),
    [(b"/strength x", "bad strength"), (b"/strength 1 2", "1 vector"), (b"/loud", "no command"), (b"caf\xe9", "UTF-8")],
)
def test_a_bad_line_ends_a_piped_conversation(chat, typed, cause):
    assert cause in chat(typed, status=2).err


def test_in_a_terminal_a_bad_line_does_not_end_the_conversation(vector):
    ours, theirs = pty.openpty()
    os.write(ours, b"/loud\n/strength 3\n/quit\n")
    command = [sys.executable, "-m", "jobs", "chat", "--vector", vector]
    ended = subprocess.run(command, stdin=theirs, capture_output=True, text=True, timeout=120)
    os.close(ours), os.close(theirs)
    assert ended.returncode == 0 and "no command" in ended.stderr and "positive at strength 3" in ended.stderr


def test_a_chat_that_outgrows_the_context_forgets_its_oldest_turns(chat):
    outcome = chat(b"the soup was so good and our room was lovely\n" * 12)
    assert "forgets its oldest" in outcome.err


def test_a_prompt_that_is_too_long_is_named_before_any_is_answered(stylevec, vector, tmp_path):
    (tmp_path / "prompts.txt").write_text("hi\n" * 20 + "the soup " * 300)
    outcome = stylevec("generate", "--prompts", tmp_path / "prompts.txt", "--vector", vector, status=2)
    assert "prompts.txt, line 21" in outcome.err and not outcome.out
