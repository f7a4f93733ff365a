"""Whether a run's size matters: peak memory as it grows, and the start-up of `status` and of a resume.

The model is a small random one, so that it hides nothing of what the run itself costs.
"""

import argparse
import csv
import os
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import chain, islice, product
from pathlib import Path
from tempfile import TemporaryDirectory

SIZES = (1_000, 10_000, 100_000)
LARGE_RUN = 500_000
LEFT_TO_DO = 1_000
ROWS_IN_A_FILE = 1_000
WORDS = [f"{adjective}-{noun}" for adjective in ("warm", "cold", "plain", "sour") for noun in "abcdefg"]
STYLEVEC = (sys.executable, "-m", "jobs")


def write_model(folder: Path, width: int, depth: int = 2) -> None:
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast, logging

    logging.disable_progress_bar()
    vocabulary = {word: token for token, word in enumerate(["<s>", "?", *WORDS])}
    words = Tokenizer(models.WordLevel(vocabulary, "?"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=words, bos_token="<s>").save_pretrained(folder)
    shape = {"num_hidden_layers": depth, "num_attention_heads": 1, "head_dim": 8, "intermediate_size": 16}
    config = AutoConfig.for_model("llama", vocab_size=len(WORDS) + 2, hidden_size=width, **shape)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)


def write_corpus(path: Path, count: int) -> None:
    rows = ((" ".join(words), "ab"[place % 2]) for place, words in enumerate(product(WORDS, repeat=4)))
    with path.open("w", newline="") as file:
        csv.writer(file).writerows(chain([("text", "label")], islice(rows, count)))


def fill(path: Path) -> None:
    """Store random vectors for nearly all of a run's sentences, in small files, as its workers would have."""
    import pyarrow as pa
    import torch

    from jobs.run.folder import Run
    from jobs.run.vector_table import SENTENCE_COLUMNS, vector_column

    run = Run.open(path)
    for batch in run.selection.slice(LEFT_TO_DO).to_batches(ROWS_IN_A_FILE):
        count = len(batch)
        made_up = {"token_ids": [2, 3, 4, 5], "loss": 1.0, "steps": 5, "exact": True}
        columns = batch.to_pydict() | {name: [value] * count for name, value in made_up.items()}
        rows = pa.table(columns, SENTENCE_COLUMNS)
        vectors = torch.randn(count, len(run.manifest.layers), run.manifest.width)
        run.sentences.add([rows.append_column("vector", vector_column(vectors.numpy()))], {})


def peak_megabytes(*words: object) -> float:
    """Return a whole command's peak memory. A child's peak starts from its parent's, so the caller must be small."""
    command = [*STYLEVEC, *map(str, words)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as process:
        log = process.stderr.read() if process.stderr else ""
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(log)
    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    return usage.ru_maxrss * bytes_per_unit / 1e6


def seconds_until(mark: bytes, *words: object) -> float:
    """Return the seconds until a command prints `mark`, and kill it then."""
    start = time.perf_counter()
    output = b""
    with subprocess.Popen([*STYLEVEC, *map(str, words)], stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
        while mark not in output:
            assert process.stdout
            chunk = os.read(process.stdout.fileno(), 4096)
            if not chunk:
                sys.exit(output.decode())
            output += chunk
        process.kill()
        return time.perf_counter() - start


def memory(folder: Path, helper: ProcessPoolExecutor) -> None:
    helper.submit(write_model, folder / "wide", 512).result()
    print(f"{'command':12} {'sentences':>9} {'vectors MB':>11} {'peak MB':>8}")
    flags_by_command = {"train": ["--max-steps", 1, "--max-loss", 1000], "activations": []}
    for command, flags in flags_by_command.items():
        for count in SIZES:
            write_corpus(folder / "corpus.csv", count)
            run = folder / f"{command}-{count}"
            job = (folder / "corpus.csv", "--model", folder / "wide", "--device", "cpu", "--out", run)
            peak = peak_megabytes(command, *job, *flags)
            stored = sum(path.stat().st_size for path in run.glob("*/*.parquet")) / 1e6
            print(f"{command:12} {count:9,} {stored:11.0f} {peak:8.0f}", flush=True)


def start_up(folder: Path, helper: ProcessPoolExecutor) -> None:
    run = folder / "large"
    corpus = folder / "corpus.csv"
    progress_bar = b"%|"
    helper.submit(write_model, folder / "narrow", 8).result()
    write_corpus(corpus, LARGE_RUN)
    train_command = ("train", corpus, "--model", folder / "narrow", "--device", "cpu", "--out", run)
    seconds_until(progress_bar, *train_command)
    print(f"\n{LARGE_RUN:,} sentences in {LARGE_RUN // ROWS_IN_A_FILE} files, seconds")
    for name, mark, words in (
        ("status", b"Trained", ("status", run)),
        ("resume with --out alone, to the first step", progress_bar, ("train", "--out", run)),
        ("resume with the same command, to the first step", progress_bar, train_command),
    ):
        for path in run.glob("sentences/*"):
            path.unlink()
        helper.submit(fill, run).result()
        print(f"{name:48} {seconds_until(mark, *words):5.1f}", flush=True)


PARTS = {"memory": memory, "start-up": start_up}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=list(PARTS), default=list(PARTS))
    parts = parser.parse_args().parts
    os.environ["DS_ACCELERATOR"] = "cpu"  # saving a model imports DeepSpeed, which would print its guess
    with TemporaryDirectory() as folder, ProcessPoolExecutor(1) as helper:  # torch stays out of this process
        for part in parts:
            PARTS[part](Path(folder), helper)


if __name__ == "__main__":
    main()
