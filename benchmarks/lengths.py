"""What length costs: the time and memory of one long row on each path, or with DATA the time for a token of long texts.

python -m benchmarks.lengths --dtype bf16
python -m benchmarks.lengths yelp:data/yelp
"""

import argparse
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import torch

from benchmarks.measuring import TensorBytes, measure
from benchmarks.random_model import VOCABULARY, random_model
from jobs import api
from jobs.cli.console import table
from jobs.cli.flags import add_flags
from jobs.corpus import Row
from jobs.run.model import load_model
from jobs.settings import DEFAULT_MODEL, ModelSettings
from jobs.settings.groups import DataSettings
from jobs.settings.values import positive_int
from steering import LanguageModel
from steering.model.devices import choose_device, choose_dtype
from steering.passes.general import GeneralModel
from steering.passes.interface import Passes
from steering.passes.packed import attention
from steering.passes.packed.model import PackedModel
from trainer.recipes import FAST

SHAPE = {"hidden_size": 512, "intermediate_size": 1536, "num_hidden_layers": 8, "num_attention_heads": 8}
LAYERS = (1, 2, 3)
ANSWER_TOKENS = 12
ROUNDS = 3


@dataclass(frozen=True, kw_only=True)
class LengthCase(ModelSettings, DataSettings):
    pass


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add_flags(parser, LengthCase)
    parser.add_argument(
        "--tokens", type=positive_int, nargs="+", help="default: 100 1000 4000, or with DATA 12 120 250"
    )
    parser.add_argument(
        "--total", type=positive_int, default=3000, help="tokens of DATA at each length (default: 3000)"
    )
    parser.add_argument(
        "--whole", type=positive_int, nargs="*", default=[120], help="also train two whole texts of these"
    )
    args = parser.parse_args()
    subject = LengthCase(**args.given)
    if subject.data:
        header = ("tokens", "trained", "texts", "sentences", "kept", "steps each", "ms a token", "against the first")
        lengths = args.tokens or [12, 120, 250]
        print(table([header, *long_texts(subject, lengths, args.total, args.whole)]))
    else:
        device = choose_device(subject.device)
        lm = random_model("llama", device, choose_dtype(subject.dtype, device), num_key_value_heads=4, **SHAPE)
        rows: list[Sequence[object]] = [("tokens", "path", "seconds", "against general", "tensors' peak MB")]
        for tokens in args.tokens or [100, 1000, 4000]:
            rows.extend(long_row(lm, tokens))
        print(table(rows))


def long_row(lm: LanguageModel, tokens: int) -> Iterator[Sequence[object]]:
    """Yield a table row for each path: the cost of the first pass and one step, for a prompt with a short answer.

    The last path is the baseline that writes all attention scores out.
    """
    row = random.Random(0).choices(range(VOCABULARY), k=tokens + 1)
    vectors = torch.ones(1, len(LAYERS), lm.width, device=lm.device)

    def step(passes: Passes, written_out_up_to: int) -> None:
        with patch.object(attention, "SHORT", written_out_up_to):
            states = passes.prefill([row[:-1]]).prefix_states
            passes.score([row[:-1]], states, vectors, [row[-ANSWER_TOKENS:]], FAST.sparsity).gradient([0])

    packed = PackedModel(lm, LAYERS)
    steps = {
        "general": partial(step, GeneralModel(lm, LAYERS), attention.SHORT),
        "packed": partial(step, packed, attention.SHORT),
        "packed, scores written out": partial(step, packed, tokens),
    }
    best_seconds = dict.fromkeys(steps, torch.inf)
    for _ in range(max(ROUNDS, 3000 // tokens)):
        for name, work in steps.items():
            best_seconds[name] = min(best_seconds[name], measure(work, lm.device).seconds)

    for name, work in steps.items():
        with TensorBytes(lm.model) as memory:
            work()
        seconds = best_seconds[name]
        yield tokens, name, f"{seconds:.2f}", f"{seconds / best_seconds['general']:.2f}", memory.peak // 10**6


def long_texts(subject: LengthCase, lengths: list[int], total: int, whole: list[int]) -> Iterator[Sequence[object]]:
    """Yield a table row for an ordinary run at each length. A run's own clock leaves out loading the model."""
    lm = load_model(subject, subject.model or DEFAULT_MODEL, subject.revision, subject.dtype)
    rows = subject.read_corpus().rows
    cases = [(length, False) for length in lengths] + [(length, True) for length in whole]
    first_ms_per_token = None
    for length, is_whole in cases:
        text_count = 2 if is_whole else max(2, total // length)
        texts = joined(lm, rows, length, text_count)
        with TemporaryDirectory() as folder:
            settings = {name: getattr(subject, name) for name in ModelSettings.flags()}
            run = api.train(texts, out=Path(folder), whole_texts=is_whole, **settings)
            assert isinstance(run, api.RunResult)
            sentences = run.sentences()
            status = run.status
        ms_per_token = 1000 * status.seconds / sentences["tokens"].sum()
        if not first_ms_per_token:
            first_ms_per_token = ms_per_token
        yield (
            length,
            "whole" if is_whole else "by default",
            len(texts),
            status.total,
            status.kept,
            f"{sentences['steps'].mean():.1f}",
            f"{ms_per_token:.1f}",
            f"{ms_per_token / first_ms_per_token:.2f}",
        )


def joined(lm: LanguageModel, rows: Sequence[Row], tokens: int, count: int) -> list[tuple[str, str]]:
    """Return `count` labelled texts of `tokens` tokens, each joined from rows of one class. The classes take turns."""
    labels = sorted({row.label for row in rows})
    texts = []
    for place in range(count):
        label = labels[place % len(labels)]
        class_texts = [row.text for row in rows if row.label == label]
        parts = random.Random(place).choices(class_texts, k=tokens)
        [token_ids] = lm.encode([" ".join(parts)])
        texts.append((lm.tokenizer.decode(token_ids[:tokens]), label))
    return texts


if __name__ == "__main__":
    main()
