"""The time of every command and of every function of the Python API, on a small input and a large one.

    python -m benchmarks.interfaces shakespeare:data/shakespeare

Each command is a new process, so its start-up counts. The functions share one process and one loaded model. Those of
`jobs.api` are what the commands call, and are timed through them. Generating is timed beside a plain transformers
script and beside llama.cpp, if its programs are on the PATH and the model is a Llama.
"""

import argparse
import json
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import steering
import trainer
from benchmarks.decoding import llama_cpp_command, quantised_model
from jobs.corpus import Options, Row, read_corpus, select
from jobs.settings import DEFAULT_MODEL
from jobs.settings.values import dtype
from steering.model.language_model import LanguageModel
from steering.model.prompts import prompt_ids

STYLEVEC = (sys.executable, "-m", "jobs")
PLAIN_TRANSFORMERS = (sys.executable, "-m", "benchmarks.plain_generate")
NEW_TOKENS = 64
MOST_CHARACTERS = 80
REQUEST = "Answer like a sports commentator."


class Size(NamedTuple):
    name: str
    trained: int  # sentences
    read: int  # sentences that are only recorded or scored
    prompts: int
    system_sentences: int  # in the system prompt
    turns: int


SIZES = (
    Size("small", trained=24, read=48, prompts=1, system_sentences=0, turns=1),
    Size("large", trained=320, read=2000, prompts=128, system_sentences=60, turns=6),
)


class Case(NamedTuple):
    name: str
    work: Callable[[], object]


class Inputs:
    """The texts and files of one size."""

    def __init__(self, rows: Sequence[Row], size: Size, folder: Path) -> None:
        self.size = size
        self.folder = folder
        self.sentences = [(row.text, row.label) for row in rows[: size.read]]
        texts = [text for text, _ in self.sentences]
        self.prompts = [f"What does this mean? {text}" for text in texts[: size.prompts]]
        self.system = " ".join(["You explain lines such as these.", *texts[: size.system_sentences]])
        self.data_file = folder / "sentences.jsonl"
        self.prompts_file = folder / "prompts.txt"
        records = [json.dumps({"text": text, "label": label}) for text, label in self.sentences]
        self.data_file.write_text("\n".join(records), "utf-8")
        self.prompts_file.write_text("\n".join(self.prompts), "utf-8")


def process(*words: object, typed: str = "") -> Callable[[], object]:
    def work() -> None:
        ended = subprocess.run([str(word) for word in words], input=typed, capture_output=True, text=True)
        if ended.returncode:
            raise ChildProcessError(ended.stderr)

    return work


def commands(inputs: Inputs, model_flags: Sequence[str]) -> Iterator[Case]:
    """Yield the commands in an order in which each finds what it needs."""
    size = inputs.size
    data = inputs.data_file
    run = inputs.folder / "runs" / "trained"
    recorded = inputs.folder / "runs" / "recorded"

    def command(name: str, *words: object, typed: str = "") -> Case:
        return Case(name, process(*STYLEVEC, name.split()[0], *words, typed=typed))

    yield command("--help")
    yield command("data", data)
    yield command("train", data, "--limit", size.trained, "--out", run, *model_flags)
    yield command("activations", data, "--out", recorded, *model_flags)
    yield command("aggregate", run)
    yield command("status", run)
    yield command("submit --dry-run", "--dry-run", "--", "train", "--out", run)

    vector = min(run.glob("styles/trained/*.safetensors"))
    steered = ["--vector", vector, "--max-new-tokens", NEW_TOKENS, *model_flags]
    yield command("info", vector)
    yield command("score", data, "--vector", vector, *model_flags)
    yield command("layers", data, *model_flags)
    yield command("generate", "--prompts", inputs.prompts_file, *steered)
    yield command("generate --system", "--prompts", inputs.prompts_file, "--system", inputs.system, *steered)
    yield command("chat", *steered, typed="\n".join(inputs.prompts[: size.turns]))
    yield command("export --gguf", vector, "--gguf", inputs.folder / "vector.gguf")

    # These have inputs of their own, whose size a user hardly changes.
    if size is SIZES[0]:
        yield command("export --checkpoint", vector, "--checkpoint", inputs.folder / "checkpoint", *model_flags)
        yield command("export --lora", vector, "--lora", inputs.folder / "adapter", *model_flags)
        described = inputs.folder / "runs" / "described"
        yield command("refine --describe", "--describe", f"lively={REQUEST}", "--out", described, *model_flags)
        yield command("compare", described)
    else:
        yield command("run", "--out", run)
    yield command("results", run.parent)


def peers(inputs: Inputs, lm: LanguageModel, llama_file: Path | None) -> Iterator[Case]:
    """Yield other programs that do the work of `generate`, without a vector."""
    plain = [*PLAIN_TRANSFORMERS, lm.name, lm.model.dtype, inputs.prompts_file, NEW_TOKENS]
    yield Case("generate: transformers", process(*plain))
    if llama_file:
        rows = [prompt_ids(lm, prompt) for prompt in inputs.prompts]
        yield Case("generate: llama.cpp", process(*llama_cpp_command(llama_file, rows)))


def functions(inputs: Inputs, lm: LanguageModel) -> Iterator[Case]:
    size = inputs.size
    sentences = inputs.sentences
    activations = list(steering.record(lm, sentences[: size.trained]))
    style = next(iter(steering.style_vectors(activations).values()))
    file = inputs.folder / "saved.safetensors"
    question = f"{inputs.system} {inputs.prompts[0]}"

    def generate() -> None:
        with style.apply(lm.model, strength=0.5):
            steering.generate(lm, question, max_new_tokens=NEW_TOKENS)

    yield Case("steering.load", partial(steering.load, lm.name, dtype=lm.model.dtype))
    yield Case("trainer.train", lambda: list(trainer.train(lm, sentences[: size.trained])))
    yield Case("steering.record", lambda: list(steering.record(lm, sentences)))
    yield Case("steering.style_vectors", partial(steering.style_vectors, activations))
    yield Case("steering.score", lambda: list(steering.score(lm, [text for text, _ in sentences], style)))
    yield Case("steering.generate", generate)
    yield Case("StyleVector.save", partial(style.save, file))
    yield Case("StyleVector.load", partial(steering.StyleVector.load, file))
    if size is SIZES[0]:
        yield Case("trainer.refine", partial(trainer.refine, lm, "lively", request=REQUEST, rounds=1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", nargs="+", metavar="DATA")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--dtype", type=dtype)
    parser.add_argument("--sizes", nargs="+", choices=[size.name for size in SIZES], help="default: both")
    parser.add_argument("--skip", nargs="+", default=[], metavar="NAME", help="such as run, or 'export --lora'")
    args = parser.parse_args()

    rows = select(read_corpus(args.data, Options()).rows, seed=0, limit=SIZES[-1].read, max_chars=MOST_CHARACTERS)
    model_flags = ["--model", args.model, *(["--dtype", args.dtype] if args.dtype else [])]
    lm = steering.load(args.model, dtype=args.dtype)
    with TemporaryDirectory() as name:
        llama_file = quantised_model(lm, Path(name))
        for size in SIZES:
            if args.sizes and size.name not in args.sizes:
                continue
            folder = Path(name, size.name)
            folder.mkdir()
            inputs = Inputs(rows, size, folder)
            for cases in (commands(inputs, model_flags), peers(inputs, lm, llama_file), functions(inputs, lm)):
                time_each(cases, size, args.skip)


def time_each(cases: Iterator[Case], size: Size, skipped: Sequence[str]) -> None:
    for case in cases:
        if case.name not in skipped:
            began = time.perf_counter()
            case.work()
            print(f"{size.name}  {case.name:24} {time.perf_counter() - began:7.2f} s", flush=True)


if __name__ == "__main__":
    main()
