"""Time the paper's procedure, a plain loop and stylevec on one model, in one run. Loading the model is not timed.

python -m benchmarks.speed yelp:data/yelp --limit 640 --max-chars 50
python -m benchmarks.speed --random-7b --limit 8000
"""

import argparse
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from statistics import mean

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
PAPER_STEPS_TIMED = 3
FIXED_STEPS = 5
RECORDING_BATCH = 32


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
        sentences, plan = [(row.text, row.label) for row in rows], make_plan(lm)
    print(f"{lm.name} on {lm.device} ({lm.model.dtype}, {torch.get_num_threads()} threads), layers {plan.layers}")
    compare_training(lm, plan, sentences, args)
    compare_recording(lm, plan, sentences)


def compare_training(lm: steering.LanguageModel, plan: Plan, sentences: Sentences, args: argparse.Namespace) -> None:
    batch_tokens = args.batch_tokens

    # An even spread over the lengths, so that the slow ways get a fair sample.
    by_length = sorted(lm.encode([text for text, _ in sentences]), key=len)
    few = [by_length[(2 * i + 1) * len(by_length) // (2 * args.plain)] for i in range(args.plain)]
    middle, start = few[len(few) // 2], [lm.first_token(), lm.encode(["\n"])[0][-1]]

    def loop(rows: list[list[int]]) -> list[tuple[int, Attempt]]:
        return [
            (len(row), plain_loop(lm.model, plan.layers, start, row, plan.max_loss, plan.max_steps)) for row in rows
        ]

    def engine(part: Sentences) -> list[tuple[int, Attempt]]:
        results = trainer.train(lm, part, max_loss=plan.max_loss, max_steps=plan.max_steps, batch_tokens=batch_tokens)
        return [(len(r.token_ids), Attempt(r.loss, r.exact, r.steps, torch.empty(0))) for r in results]

    loop([middle])  # warm up
    paper = measure(lambda: paper_steps(lm.model, plan.layers, lm.first_token(), middle, PAPER_STEPS_TIMED), lm.device)
    ways = {"plain loop": measure(lambda: loop(few), lm.device)}
    before = product_rates(lm.device)
    ways["stylevec"] = measure(lambda: engine(sentences), lm.device)
    rates = {name: (rate + before[name]) / 2 for name, rate in product_rates(lm.device).items()}  # the machine drifts
    print("Products, GFLOP/s:", "; ".join(f"{name} {rate / 1e9:.0f}" for name, rate in rates.items()))
    if args.tenth:
        ways["stylevec, a tenth"] = measure(lambda: engine(sentences[: len(sentences) // 10]), lm.device)

    header = ("", "sentences", "kept", "seconds", "kept/s", "steps each", "sentence-steps/s", "peak GB", "useful")
    paper_row = ("paper", 1, "-", f"{paper.seconds:.1f}", "-", "-", f"{PAPER_STEPS_TIMED / paper.seconds:.2f}")
    rows = [_row(name, way, lm, plan, max(rates.values())) for name, way in ways.items()]
    print(table([header, (*paper_row, f"{paper.peak_bytes / 1e9:.2f}", "-"), *rows]))
    print(
        f"The paper's procedure was timed for {PAPER_STEPS_TIMED} steps of one sentence: its {PAPER.max_steps} would "
        f"take {paper.seconds / PAPER_STEPS_TIMED * PAPER.max_steps:.0f} s. `kept` is exact and under the loss limit. "
        "`useful` is the needed arithmetic, with no padding, as a share of the best rate above."
    )
    ours, plain = (_speeds(ways[name], plan) for name in ("stylevec", "plain loop"))
    kept = f"{ours[0] / plain[0]:.1f} times its kept vectors and " if plain[0] else ""
    print(f"Against the plain loop: {kept}{ours[1] / plain[1]:.1f} times its sentence-steps a second.")
    if ours[0]:
        print(f"A kept vector costs {max(rates.values()) / ours[0] / 1e9:.1f} GFLOP: its seconds times the best rate.")


def compare_recording(lm: steering.LanguageModel, plan: Plan, sentences: Sentences) -> None:
    texts = [lm.tokenizer.decode(plan.start_ids) + text for text, _ in sentences]
    batch_tokens = round(RECORDING_BATCH * (len(plan.start_ids) + mean(map(len, lm.encode([t for t, _ in sentences])))))
    ours = measure(lambda: steering.style_vectors(steering.record(lm, sentences, batch_tokens=batch_tokens)), lm.device)
    print(f"Activations, about {RECORDING_BATCH} sentences a batch: {len(sentences) / ours.seconds:.1f} a second.")
    if find_spec("steering_vectors") is None:
        print("To compare them with steering-vectors: pip install --no-deps steering-vectors")
        return
    from steering_vectors import train_steering_vector

    pairs, options = list(zip(texts[::2], texts[1::2], strict=False)), {"layers": list(plan.layers)}
    theirs = measure(
        lambda: train_steering_vector(lm.model, lm.tokenizer, pairs, batch_size=RECORDING_BATCH, **options), lm.device
    )
    rate = 2 * len(pairs) / theirs.seconds
    print(f"steering-vectors: {rate:.1f} a second. stylevec is {len(sentences) / ours.seconds / rate:.1f} times that.")


def _speeds(way: Measured[list[tuple[int, Attempt]]], plan: Plan) -> tuple[float, float]:
    """Kept vectors and sentence-steps a second."""
    kept = sum(attempt.exact and attempt.loss < plan.max_loss for _, attempt in way.result)
    return kept / way.seconds, sum(attempt.steps for _, attempt in way.result) / way.seconds


def _row(
    name: str, way: Measured[list[tuple[int, Attempt]]], lm: steering.LanguageModel, plan: Plan, best_rate: float
) -> Sequence[object]:
    kept, steps = _speeds(way, plan)
    useful = _needed_operations(lm, plan, [(tokens, attempt.steps) for tokens, attempt in way.result]) / way.seconds
    count = len(way.result)
    figures = (f"{way.seconds:.1f}", f"{kept:.2f}", f"{steps * way.seconds / count:.2f}", f"{steps:.2f}")
    return (
        name,
        count,
        round(kept * way.seconds),
        *figures,
        f"{way.peak_bytes / 1e9:.2f}",
        f"{useful / best_rate:.0%}",
    )


def _needed_operations(lm: steering.LanguageModel, plan: Plan, sentences: list[tuple[int, int]]) -> int:
    """For (tokens, steps): the lower blocks once, the rest forward and back for each step, and forward once more.

    The head counts only forward, since the `fast` recipe makes its backward pass sparse. Attention is not counted.
    """
    weights = [sum(p.numel() for p in block.parameters() if p.ndim > 1) for block in find_blocks(lm.model)]
    lower, upper = sum(weights[: plan.layers[0] + 1]), sum(weights[plan.layers[0] + 1 :])
    head, extra = lm.model.get_output_embeddings().weight.numel(), len(plan.start_ids) - 1
    return sum(
        2 * (lower * (n + extra) + (2 * steps + 1) * upper * (n + extra) + (steps + 1) * head * n)
        for n, steps in sentences
    )


if __name__ == "__main__":
    main()
