"""Tokens a second of steered generation, beside plain transformers and llama.cpp, for one prompt and for many.

    python -m benchmarks.decoding --model HuggingFaceTB/SmolLM2-360M-Instruct --dtype bf16

Reading the prompts counts, and loading the model does not. llama.cpp is timed if its programs are on the PATH and the
model is a Llama. It gets the weights in Q8_0, which are half the bytes of bf16, and prompts of the same mean length.
"""

import argparse
import json
import shutil
import subprocess
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from statistics import fmean, median
from tempfile import TemporaryDirectory

import torch

import steering
from benchmarks.llama_gguf import CONTEXT_TOKENS, write_gguf_model
from benchmarks.measuring import measure
from jobs.settings.values import dtype, positive_int
from steering.decoding import continuations
from steering.evaluation.evaluator import RIVALS
from steering.model.continuation import end_tokens
from steering.model.language_model import LanguageModel
from steering.model.prompts import prompt_ids

NEW_TOKENS = 64

Rows = Sequence[Sequence[int]]
Rate = Callable[[Rows], float]  # from prompts to the tokens a second of their answers


def stylevec_rate(lm: LanguageModel, rows: Rows) -> float:
    def never_end(_: object, logits: torch.Tensor) -> torch.Tensor:
        logits[:, end_tokens(lm)] = -torch.inf
        return logits

    vector = torch.full((1, lm.width), 0.01)
    style = steering.StyleVector(label="any", method="constant", model=lm.name, layers=(lm.depth // 2,), vector=vector)
    with style.apply(lm.model, strength=1):
        measured = measure(lambda: continuations(lm, rows, NEW_TOKENS, never_end, {}), lm.device)
    return sum(map(len, measured.result)) / measured.seconds


def transformers_rate(lm: LanguageModel, rows: Rows) -> float:
    lm.tokenizer.pad_token = lm.tokenizer.pad_token or lm.tokenizer.eos_token
    batch = lm.tokenizer.pad({"input_ids": rows}, padding_side="left", return_tensors="pt").to(lm.device)
    generate = partial(
        lm.model.generate, **batch, do_sample=False, min_new_tokens=NEW_TOKENS, max_new_tokens=NEW_TOKENS
    )
    return len(rows) * NEW_TOKENS / measure(generate, lm.device).seconds


def llama_cpp_command(model_file: Path, rows: Rows) -> list[str]:
    options = {
        "--model": model_file,
        "--threads": torch.get_num_threads(),
        "--ctx-size": len(rows) * CONTEXT_TOKENS,
        "-npp": round(fmean(map(len, rows))),
        "-ntg": NEW_TOKENS,
        "-npl": len(rows),
        "--output-format": "jsonl",
    }
    return ["llama-batched-bench", *(str(word) for option in options.items() for word in option)]


def llama_cpp_rate(model_file: Path, rows: Rows) -> float:
    output = subprocess.run(llama_cpp_command(model_file, rows), check=True, capture_output=True, text=True).stdout
    [line] = [line for line in output.splitlines() if line.startswith("{")]
    return len(rows) * NEW_TOKENS / json.loads(line)["t"]


def quantised_model(lm: LanguageModel, folder: Path) -> Path | None:
    """Write the model for llama.cpp. Return None if its programs are missing, or the model is no Llama."""
    if not shutil.which("llama-batched-bench") or lm.model.config.model_type != "llama":
        return None
    exact = folder / "f32.gguf"
    quantised = folder / "q8_0.gguf"
    write_gguf_model(lm, exact)
    subprocess.run(["llama-quantize", exact, quantised, "Q8_0"], check=True, capture_output=True)
    return quantised


def print_rates(contenders: dict[str, Rate], rows: Rows, rounds: int) -> None:
    """The contenders take turns, so that a drift in the machine's speed falls on all alike."""
    rates: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, rate in contenders.items():
            rates[name].append(rate(rows))
    ours = median(rates["stylevec"])
    for name in contenders:
        theirs = median(rates[name])
        print(f"{len(rows):7}  {name:12} {theirs:15.1f} {ours / theirs:17.2f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--dtype", type=dtype)
    parser.add_argument("--prompts", type=positive_int, nargs="+", default=[1, 32])
    parser.add_argument("--rounds", type=positive_int, default=3)
    args = parser.parse_args()

    lm = steering.load(args.model, dtype=args.dtype)
    prompts = [prompt_ids(lm, text, None, None, False) for text in RIVALS.read_text("utf-8").splitlines()]
    contenders: dict[str, Rate] = {
        "stylevec": partial(stylevec_rate, lm),
        "transformers": partial(transformers_rate, lm),
    }
    stylevec_rate(lm, prompts[:1])  # The first call has the self-check.

    with TemporaryDirectory() as folder:
        llama_file = quantised_model(lm, Path(folder))
        if llama_file:
            contenders["llama.cpp"] = partial(llama_cpp_rate, llama_file)
        print(f"{'prompts':7}  {'':12} {'tokens a second':>15} {'stylevec is times':>17}")
        for count in args.prompts:
            print_rates(contenders, prompts[:count], args.rounds)


if __name__ == "__main__":
    main()
