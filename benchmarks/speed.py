"""Time the paper's procedure, a plain loop and stylevec on one model, in one run. Loading the model is not timed.

python -m benchmarks.speed yelp:data/yelp --limit 640 --max-chars 50
python -m benchmarks.speed --random-7b --limit 8000
"""

import argparse
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from statistics import mean
from typing import NamedTuple

import torch

import steering
import trainer
from benchmarks.baselines import Attempt, paper_steps, plain_loop
from benchmarks.measuring import Measured, measure, product_rates
from benchmarks.random_model import random_7b, random_sentences
from jobs.cli.console import table
from jobs.cli.flags import add_flags
from jobs.run.model import load_model
from jobs.settings import DEFAULT_MODEL, ModelSettings, SampleSettings
from jobs.settings.values import positive_int
from steering.model.architecture import find_blocks
from trainer.plan import Plan, make_plan
from trainer.recipes import PAPER

Sentences = list[tuple[str, str]]
Attempts = list[tuple[int, Attempt]]  # each with its sentence's number of tokens
PAPER_STEPS_TIMED = 3
FIXED_STEPS = 5
RECORDING_BATCH = 32


class TrainingSpeed(NamedTuple):
    kept_per_second: float
    steps_per_second: float  # counting each sentence's steps


@dataclass(frozen=True, kw_only=True)
class Subject(ModelSettings, SampleSettings):
    pass


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add_flags(parser, Subject)
    parser.add_argument("--random-7b", type=positive_int, nargs="?", const=32, metavar="BLOCKS", help="default: 32")
    parser.add_argument("--batch-tokens", type=positive_int)
    parser.add_argument("--plain", type=positive_int, default=48, help="sentences for the plain loop (default: 48)")
    parser.add_argument("--tenth", action="store_true", help="also time a tenth of the sentences")
    args = parser.parse_args()
    subject = Subject(**args.given)

    if args.random_7b:
        lm = random_7b(args.random_7b, subject)
        sentences = random_sentences(subject.limit or 8000)
        plan = make_plan(lm, max_loss=1e-30, max_steps=FIXED_STEPS)  # no sentence ends early
    else:
        lm = load_model(subject, subject.model or DEFAULT_MODEL, subject.revision, subject.dtype)
        rows = subject.sample(subject.read_corpus())
        sentences = [(row.text, row.label) for row in rows]
        plan = make_plan(lm)
    print(f"{lm.name} on {lm.device} ({lm.model.dtype}, {torch.get_num_threads()} threads), layers {plan.layers}")
    compare_training(lm, plan, sentences, args)
    compare_recording(lm, plan, sentences)


def compare_training(lm: steering.LanguageModel, plan: Plan, sentences: Sentences, args: argparse.Namespace) -> None:
    # An even spread over the lengths, so that the slow trainers get a fair sample.
    by_length = sorted(lm.encode([text for text, _ in sentences]), key=len)
    sample = [by_length[(2 * i + 1) * len(by_length) // (2 * args.plain)] for i in range(args.plain)]
    median_row = sample[len(sample) // 2]
    start_ids = [lm.first_token(), lm.encode(["\n"])[0][-1]]

    def train_as_in_paper() -> None:
        paper_steps(lm.model, plan.layers, lm.first_token(), median_row, PAPER_STEPS_TIMED)

    def train_plainly(rows: list[list[int]]) -> Attempts:
        return [
            (len(row), plain_loop(lm.model, plan.layers, start_ids, row, plan.max_loss, plan.max_steps)) for row in rows
        ]

    def train_with_engine(part: Sentences) -> Attempts:
        results = trainer.train(
            lm, part, max_loss=plan.max_loss, max_steps=plan.max_steps, batch_tokens=args.batch_tokens
        )
        return [
            (len(result.token_ids), Attempt(result.loss, result.exact, result.steps, torch.empty(0)))
            for result in results
        ]

    train_plainly([median_row])  # warm up
    paper = measure(train_as_in_paper, lm.device)
    timings = {"plain loop": measure(lambda: train_plainly(sample), lm.device)}

    # The machine's speed drifts, so its rates are measured before and after.
    rates_before = product_rates(lm.device)
    timings["stylevec"] = measure(lambda: train_with_engine(sentences), lm.device)
    rates_after = product_rates(lm.device)
    rates = {name: (rate + rates_before[name]) / 2 for name, rate in rates_after.items()}
    print("Products, GFLOP/s:", "; ".join(f"{name} {rate / 1e9:.0f}" for name, rate in rates.items()))

    if args.tenth:
        timings["stylevec, a tenth"] = measure(lambda: train_with_engine(sentences[: len(sentences) // 10]), lm.device)
    _print_training(lm, plan, paper, timings, best_rate=max(rates.values()))


def _print_training(
    lm: steering.LanguageModel,
    plan: Plan,
    paper: Measured[None],
    timings: dict[str, Measured[Attempts]],
    best_rate: float,
) -> None:
    header = ("", "sentences", "kept", "seconds", "kept/s", "steps each", "sentence-steps/s", "peak GB", "useful")
    paper_speed = f"{PAPER_STEPS_TIMED / paper.seconds:.2f}"
    paper_row = ("paper", 1, "-", f"{paper.seconds:.1f}", "-", "-", paper_speed, f"{paper.peak_bytes / 1e9:.2f}", "-")
    rows = [_row(name, timing, lm, plan, best_rate) for name, timing in timings.items()]
    print(table([header, paper_row, *rows]))
    print(
        f"The paper's procedure was timed for {PAPER_STEPS_TIMED} steps of one sentence: its {PAPER.max_steps} would "
        f"take {paper.seconds / PAPER_STEPS_TIMED * PAPER.max_steps:.0f} s. `kept` is exact and under the loss limit. "
        "`useful` is the needed arithmetic, with no padding, as a share of the best rate above."
    )

    ours = _speed(timings["stylevec"], plan)
    plain = _speed(timings["plain loop"], plan)
    kept_clause = ""
    if plain.kept_per_second:
        kept_clause = f"{ours.kept_per_second / plain.kept_per_second:.1f} times its kept vectors and "
    step_ratio = ours.steps_per_second / plain.steps_per_second
    print(f"Against the plain loop: {kept_clause}{step_ratio:.1f} times its sentence-steps a second.")
    if ours.kept_per_second:
        gigaflop = best_rate / ours.kept_per_second / 1e9
        print(f"A kept vector costs {gigaflop:.1f} GFLOP: its seconds times the best rate.")


def compare_recording(lm: steering.LanguageModel, plan: Plan, sentences: Sentences) -> None:
    texts = [lm.tokenizer.decode(plan.start_ids) + text for text, _ in sentences]
    mean_tokens = mean(map(len, lm.encode([text for text, _ in sentences])))
    batch_tokens = round(RECORDING_BATCH * (len(plan.start_ids) + mean_tokens))
    ours = measure(lambda: steering.style_vectors(steering.record(lm, sentences, batch_tokens=batch_tokens)), lm.device)
    our_rate = len(sentences) / ours.seconds
    print(f"Activations, about {RECORDING_BATCH} sentences a batch: {our_rate:.1f} a second.")
    if find_spec("steering_vectors") is None:
        print("To compare them with steering-vectors: pip install --no-deps steering-vectors")
        return
    from steering_vectors import train_steering_vector

    pairs = list(zip(texts[::2], texts[1::2], strict=False))
    layers = list(plan.layers)
    theirs = measure(
        lambda: train_steering_vector(lm.model, lm.tokenizer, pairs, batch_size=RECORDING_BATCH, layers=layers),
        lm.device,
    )
    their_rate = 2 * len(pairs) / theirs.seconds
    print(f"steering-vectors: {their_rate:.1f} a second. stylevec is {our_rate / their_rate:.1f} times that.")


def _speed(timing: Measured[Attempts], plan: Plan) -> TrainingSpeed:
    kept = sum(attempt.exact and attempt.loss < plan.max_loss for _, attempt in timing.result)
    steps = sum(attempt.steps for _, attempt in timing.result)
    return TrainingSpeed(kept / timing.seconds, steps / timing.seconds)


def _row(
    name: str, timing: Measured[Attempts], lm: steering.LanguageModel, plan: Plan, best_rate: float
) -> Sequence[object]:
    speed = _speed(timing, plan)
    tokens_and_steps = [(tokens, attempt.steps) for tokens, attempt in timing.result]
    useful_rate = _needed_operations(lm, plan, tokens_and_steps) / timing.seconds
    count = len(timing.result)
    return (
        name,
        count,
        round(speed.kept_per_second * timing.seconds),
        f"{timing.seconds:.1f}",
        f"{speed.kept_per_second:.2f}",
        f"{speed.steps_per_second * timing.seconds / count:.2f}",
        f"{speed.steps_per_second:.2f}",
        f"{timing.peak_bytes / 1e9:.2f}",
        f"{useful_rate / best_rate:.0%}",
    )


def _needed_operations(lm: steering.LanguageModel, plan: Plan, sentences: list[tuple[int, int]]) -> int:
    """Return the floating-point operations that training needs. Each sentence is given as (tokens, steps).

    The lower blocks run once. The rest run forward and back for each step, and forward once more. The head counts only
    forward, since the `fast` recipe makes its backward pass sparse. Attention is not counted.
    """
    block_weights = []
    for block in find_blocks(lm.model):
        block_weights.append(sum(weight.numel() for weight in block.parameters() if weight.ndim > 1))
    lower_weights = sum(block_weights[: plan.layers[0] + 1])
    upper_weights = sum(block_weights[plan.layers[0] + 1 :])
    head_weights = lm.model.get_output_embeddings().weight.numel()

    multiply_adds = 0
    for tokens, steps in sentences:
        positions = tokens + len(plan.start_ids) - 1
        multiply_adds += lower_weights * positions
        multiply_adds += (2 * steps + 1) * upper_weights * positions
        multiply_adds += (steps + 1) * head_weights * tokens
    return 2 * multiply_adds


if __name__ == "__main__":
    main()
