"""Time a round of refining with int8 products and with exact ones, and show how far their losses differ.

python -m benchmarks.refining --model HuggingFaceTB/SmolLM2-1.7B-Instruct --layers 13 14 15
"""

import argparse
from functools import partial

import torch

import steering
from benchmarks.measuring import measure
from jobs.cli.console import table
from steering.model.prompts import prompt_ids
from steering.model.start import residual_rms
from steering.noise import seeded_noise
from trainer.refining import recipe
from trainer.refining.material import material
from trainer.refining.policy import Policy
from trainer.refining.rounds import State, next_state


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", required=True)
    parser.add_argument("--layers", type=int, nargs="+", required=True)
    args = parser.parse_args()
    lm, prompts = steering.load(args.model, device="cpu", dtype="bf16"), material().prompts
    size = recipe.SHARE * torch.tensor(residual_rms(lm, args.layers))[:, None]
    state = State.at(seeded_noise(torch.Size([len(args.layers), lm.width]), "benchmark"))
    rounded, exact = (Policy(lm, args.layers, partial(prompt_ids, lm), allow_int8=own) for own in (True, False))
    if not rounded.rounded:
        parser.exit(1, "Refining does not use int8 for this model on this processor.\n")

    def seconds(policy: Policy) -> float:
        def fluency(asked: list[str], answers: list[str]) -> list[float]:
            return (-policy.losses(asked, lm.encode([answer or "." for answer in answers]))).tolist()

        return measure(partial(next_state, state, policy, fluency, prompts, {}, size, ""), lm.device).seconds

    fast, slow = seconds(rounded), seconds(exact)
    answers = rounded.answers(few := prompts[: recipe.PROMPTS])
    error = abs(rounded.losses(few, answers) - exact.losses(few, answers)).mean()
    heads = ("exact, seconds", "int8, seconds", "times as fast", "error in an answer's mean loss, nats")
    print(table([heads, (f"{slow:.0f}", f"{fast:.0f}", f"{slow / fast:.1f}", f"{error:.3f}")]))


if __name__ == "__main__":
    main()
