"""Time training on random models of one shape: each family against Llama, or on the general path against a plain loop.

python -m benchmarks.families --dtype bf16
python -m benchmarks.families --dtype bf16 --only granite qwen3_moe
"""

import argparse
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

import trainer
from benchmarks.baselines import plain_loop
from benchmarks.measuring import measure
from benchmarks.random_model import random_model, random_sentences
from jobs.cli.console import table
from jobs.settings.values import dtype, positive_int
from steering import LanguageModel
from steering.model.devices import choose_device, choose_dtype
from steering.passes.packed.families import FAMILIES, why_not_packed
from trainer.plan import make_plan

PEAKED = "llama, peaked logits"
HOOKED = "llama, general path"
OTHERS = ("granite", "cohere2", "exaone4", "ministral3", "qwen3_moe", "qwen3_5_text")
STEPS = 4
PLAIN_SENTENCES = 4
NEVER = 1e-30  # a loss that no sentence reaches, so that none ends early


def shape(kind: str, width: int) -> dict[str, Any]:
    """Return a model's config. A mixture of experts and a hybrid get about as much arithmetic as the dense models."""
    heads = width // 64
    extras_by_kind = {
        "qwen3_moe": {"num_experts": 32, "num_experts_per_tok": 4, "moe_intermediate_size": 3 * width // 4},
        "qwen3_5_text": {"linear_num_key_heads": heads // 2, "linear_num_value_heads": heads // 2},
    }
    return {
        "hidden_size": width,
        "intermediate_size": 3 * width,
        "num_hidden_layers": 12,
        "num_attention_heads": heads,
        "num_key_value_heads": heads // 2,
        "head_dim": 64,
        "pad_token_id": None,
        "tie_word_embeddings": False,
        **extras_by_kind.get(kind, {}),
    }


def main() -> None:
    args = parse_arguments()
    device = choose_device(args.device)
    sentences = random_sentences(args.limit)

    best_seconds: dict[str, dict[str, float]] = {name: {} for name in ("llama", *args.only)}  # by model and trainer
    for _ in range(args.rounds):  # the models take turns, so that a slow spell of the machine meets them all
        for name, by_trainer in best_seconds.items():
            for trainer_name, work in workloads(name, sentences, device, args).items():
                seconds = measure(work, device).seconds
                by_trainer[trainer_name] = min(by_trainer.get(trainer_name, torch.inf), seconds)
    print(report(best_seconds, sentences, args.rounds))


def parse_arguments() -> argparse.Namespace:
    names = [*FAMILIES, PEAKED, HOOKED, *OTHERS]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device")
    parser.add_argument("--dtype", type=dtype)
    parser.add_argument("--vocabulary", type=positive_int, default=152_000)
    parser.add_argument("--width", type=positive_int, default=512)
    parser.add_argument("--limit", type=positive_int, default=80)
    parser.add_argument("--rounds", type=positive_int, default=3)
    parser.add_argument("--only", nargs="+", choices=names, default=names, metavar="NAME", help="%(choices)s")
    return parser.parse_args()


def workloads(
    name: str, sentences: list[tuple[str, str]], device: torch.device, args: argparse.Namespace
) -> dict[str, Callable[[], object]]:
    """Build the named model, and return the work to time: our trainer, and off the packed path a plain loop too."""
    kind = name.partition(",")[0]
    model_dtype = choose_dtype(args.dtype, device)
    lm = random_model(kind, device, model_dtype, vocab_size=args.vocabulary, **shape(kind, args.width))
    if name == PEAKED:
        lm.model.get_output_embeddings().weight.mul_(20)
    if name == HOOKED:
        lm.model.get_input_embeddings().register_forward_hook(lambda *_: None)

    # `train` runs the self-check at once and trains only as its results are read, so the check is not timed.
    results = trainer.train(lm, sentences, max_loss=NEVER, max_steps=STEPS)
    work: dict[str, Callable[[], object]] = {"ours": partial(list, results)}
    if why_not_packed(lm.model):
        work["plain"] = partial(train_plainly, lm, sentences[:PLAIN_SENTENCES])
    return work


def report(best_seconds: dict[str, dict[str, float]], sentences: list[tuple[str, str]], rounds: int) -> str:
    # The plain loop trains only the first few sentences, so its time is scaled up by their share of the tokens.
    token_counts = [len(text.split()) for text, _ in sentences]
    plain_scale = sum(token_counts) / sum(token_counts[:PLAIN_SENTENCES])
    llama_seconds = best_seconds["llama"]["ours"]

    rows = [("model", f"seconds, best of {rounds}", "against llama", "times the plain loop's speed")]
    for name, by_trainer in best_seconds.items():
        seconds = by_trainer["ours"]
        speedup = f"{by_trainer['plain'] * plain_scale / seconds:.1f}" if "plain" in by_trainer else ""
        rows.append((name, f"{seconds:.1f}", f"{seconds / llama_seconds:.2f}", speedup))
    return table(rows)


def train_plainly(lm: LanguageModel, sentences: list[tuple[str, str]]) -> None:
    plan = make_plan(lm, "paper")  # this recipe's plan measures nothing, and so takes no time
    for token_ids in lm.encode([text for text, _ in sentences]):
        plain_loop(lm.model, plan.layers, plan.start_ids, token_ids, NEVER, STEPS)


if __name__ == "__main__":
    main()
