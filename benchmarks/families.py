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

PEAKED, HOOKED = "llama, peaked logits", "llama, general path"
OTHERS = ("granite", "cohere2", "exaone4", "ministral3", "qwen3_moe", "qwen3_5_text")
STEPS = 4
PLAIN_SENTENCES = 4
NEVER = 1e-30  # a loss that no sentence reaches, so that none ends early


def shape(kind: str, width: int) -> dict[str, Any]:
    """A mixture of experts and a hybrid do about as much arithmetic for a token as the dense models."""
    heads = width // 64
    own = {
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
        **own.get(kind, {}),
    }


def main() -> None:
    names = [*FAMILIES, PEAKED, HOOKED, *OTHERS]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device")
    parser.add_argument("--dtype", type=dtype)
    parser.add_argument("--vocabulary", type=positive_int, default=152_000)
    parser.add_argument("--width", type=positive_int, default=512)
    parser.add_argument("--limit", type=positive_int, default=80)
    parser.add_argument("--rounds", type=positive_int, default=3)
    parser.add_argument("--only", nargs="+", choices=names, default=names, metavar="NAME", help="%(choices)s")
    args = parser.parse_args()
    device, sentences = choose_device(args.device), random_sentences(args.limit)

    def ways(name: str) -> dict[str, Callable[[], object]]:
        kind = name.partition(",")[0]
        own_dtype = choose_dtype(args.dtype, device)
        lm = random_model(kind, device, own_dtype, vocab_size=args.vocabulary, **shape(kind, args.width))
        if name == PEAKED:
            lm.model.get_output_embeddings().weight.mul_(20)
        if name == HOOKED:
            lm.model.get_input_embeddings().register_forward_hook(lambda *_: None)
        results = trainer.train(lm, sentences, max_loss=NEVER, max_steps=STEPS)  # the self-check is over by now
        plain = {"plain": partial(loop, lm, sentences[:PLAIN_SENTENCES])} if why_not_packed(lm.model) else {}
        return {"ours": partial(list, results), **plain}

    seconds: dict[str, dict[str, float]] = {name: {} for name in ("llama", *args.only)}
    for name in [*seconds] * args.rounds:  # in turns, so that a slow spell of the machine meets them all
        for way, work in ways(name).items():
            seconds[name][way] = min(seconds[name].get(way, torch.inf), measure(work, device).seconds)
    tokens = [len(text.split()) for text, _ in sentences]
    scale, rows = sum(tokens) / sum(tokens[:PLAIN_SENTENCES]), []
    for name, own in seconds.items():
        faster = f"{own['plain'] * scale / own['ours']:.1f}" if "plain" in own else ""
        rows.append((name, f"{own['ours']:.1f}", f"{own['ours'] / seconds['llama']['ours']:.2f}", faster))
    print(table([("model", f"seconds, best of {args.rounds}", "against llama", "times the plain loop's speed"), *rows]))


def loop(lm: LanguageModel, sentences: list[tuple[str, str]]) -> None:
    plan = make_plan(lm, "paper")  # which measures nothing
    for token_ids in lm.encode([text for text, _ in sentences]):
        plain_loop(lm.model, plan.layers, plan.start_ids, token_ids, NEVER, STEPS)


if __name__ == "__main__":
    main()
