"""Running a Llama in real llama.cpp."""

import json
import os
import shutil
import subprocess
import time
from contextlib import contextmanager, suppress
from urllib.request import ProxyHandler, Request, build_opener

import numpy as np
import pytest
import torch

from benchmarks.llama_gguf import write_gguf_model
from jobs.work.workers import free_port

EXACT = ["-fa", "off", "-ctk", "f32", "-ctv", "f32", "-ngl", "0"]


def last_logits(model, text, *flags):
    folder = model.parent / "logits"
    command = ["llama-debug", "-m", model, "-p", text, *EXACT, "--save-logits", "--logits-output-dir", folder, *flags]
    subprocess.run(command, check=True, capture_output=True)
    return torch.tensor(np.fromfile(folder / f"llamacpp-{model.stem}.bin", dtype=np.float32))


def answer_in_letters(lm):
    """The server refuses an answer that is not UTF-8."""
    texts = lm.tokenizer.batch_decode([[token] for token in range(len(lm.tokenizer))])
    is_text = torch.tensor([text.isascii() and text.isalpha() for text in texts])
    lm.model.lm_head.weight.data[: len(texts)][~is_text] = 0
    lm.model.lm_head.weight.data[len(texts) :] = 0


@contextmanager
def serving(lm, folder, *flags):
    """Yields a function from a prompt's tokens, a count and the request's other fields to the greedy response."""
    if not shutil.which("llama-server") and not os.environ.get("CI"):
        pytest.skip("llama.cpp is not installed")
    write_gguf_model(lm, folder / "model.gguf")
    port = free_port()

    def complete(prompt, count, **fields):
        body = {"prompt": prompt, "n_predict": count, "temperature": 0, "return_tokens": True, **fields}
        request = Request(f"http://127.0.0.1:{port}/completion", json.dumps(body).encode())
        deadline = time.monotonic() + 60
        while server.poll() is None and time.monotonic() < deadline:
            with suppress(OSError):  # until it has loaded
                return json.load(build_opener(ProxyHandler({})).open(request, timeout=30))
            time.sleep(0.2)
        pytest.fail("llama-server gave no answer")

    command = [
        "llama-server",
        "-m",
        "model.gguf",
        *flags,
        *EXACT,
        "-t",
        "1",
        "--host",
        "127.0.0.1",
        "--port",
        str(port),
    ]
    with subprocess.Popen(command, cwd=folder) as server:
        try:
            yield complete
        finally:
            server.terminate()
