"""Time training on random models of one shape: other families against Llama, and flat logits against peaked ones.

python -m benchmarks.families --dtype bf16
"""

import argparse
from functools import partial

import torch

import trainer
from benchmarks.measuring import measure
from benchmarks.random_model import random_model, random_sentences
from jobs.cli.console import table
from jobs.settings.values import dtype, positive_int
from steering import LanguageModel
from steering.model.devices import choose_device, choose_dtype
from steering.passes.packed.families import FAMILIES

SHAPE = {
    "hidden_size": 512,
    "intermediate_size": 1536,
    "num_hidden_layers": 12,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 64,
    "pad_token_id": None,
    "tie_word_embeddings": False,
}
PEAKED = "llama, peaked logits"
STEPS = 4
ROUNDS = 3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device")
    parser.add_argument("--dtype", type=dtype)
    parser.add_argument("--vocabulary", type=positive_int, default=152_000)
    parser.add_argument("--limit", type=positive_int, default=80)
    args = parser.parse_args()
    device, sentences = choose_device(args.device), random_sentences(args.limit)

    def train(lm: LanguageModel) -> list[trainer.SentenceVector]:
        return list(trainer.train(lm, sentences, max_loss=1e-30, max_steps=STEPS))  # no sentence ends early

    seconds: dict[str, float] = {}
    for name in [*FAMILIES, PEAKED] * ROUNDS:  # in turns, so that a slow spell of the machine meets them all
        lm = random_model(
            name.partition(",")[0], device, choose_dtype(args.dtype, device), vocab_size=args.vocabulary, **SHAPE
        )
        if name == PEAKED:
            lm.model.get_output_embeddings().weight.mul_(20)
        seconds[name] = min(seconds.get(name, torch.inf), measure(partial(train, lm), device).seconds)
    rows = [(name, f"{own:.1f}", f"{own / seconds['llama']:.2f}") for name, own in seconds.items()]
    print(table([("model", f"seconds, best of {ROUNDS}", "against llama"), *rows]))


if __name__ == "__main__":
    main()
