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
        print(table([header, *long_texts(subject, args.tokens or [12, 120, 250], args.total, args.whole)]))
    else:
        device = choose_device(subject.device)
        lm = random_model("llama", device, choose_dtype(subject.dtype, device), num_key_value_heads=4, **SHAPE)
        header_of_rows = ("tokens", "path", "seconds", "against general", "tensors' peak MB")
        print(
            table([header_of_rows, *(row for count in args.tokens or [100, 1000, 4000] for row in long_row(lm, count))])
        )


def long_row(lm: LanguageModel, tokens: int) -> Iterator[Sequence[object]]:
    """The first pass and one step, for a prompt with a short answer. The baseline writes all attention scores out."""
    row = random.Random(0).choices(range(VOCABULARY), k=tokens + 1)
    vectors = torch.ones(1, len(LAYERS), lm.width, device=lm.device)

    def step(passes: Passes, short: int) -> None:
        with patch.object(attention, "SHORT", short):
            states = passes.prefill([row[:-1]]).prefix_states
            passes.score([row[:-1]], states, vectors, [row[-ANSWER_TOKENS:]], FAST.sparsity).gradient([0])

    packed = PackedModel(lm, LAYERS)
    ways = {
        "general": partial(step, GeneralModel(lm, LAYERS), attention.SHORT),
        "packed": partial(step, packed, attention.SHORT),
        "packed, scores written out": partial(step, packed, tokens),
    }
    rounds = [[measure(way, lm.device).seconds for way in ways.values()] for _ in range(max(ROUNDS, 3000 // tokens))]
    seconds = list(map(min, zip(*rounds, strict=True)))
    for (name, way), own in zip(ways.items(), seconds, strict=True):
        with TensorBytes(lm.model) as memory:
            way()
        yield tokens, name, f"{own:.2f}", f"{own / seconds[0]:.2f}", memory.peak // 10**6


def long_texts(subject: LengthCase, lengths: list[int], total: int, whole: list[int]) -> Iterator[Sequence[object]]:
    """Ordinary runs. Their own clock leaves out loading the model."""
    lm = load_model(subject, subject.model or DEFAULT_MODEL, subject.revision, subject.dtype)
    rows, first = subject.read_corpus().rows, None
    for length, is_whole in [*((own, False) for own in lengths), *((own, True) for own in whole)]:
        texts = joined(lm, rows, length, 2 if is_whole else max(2, total // length))
        with TemporaryDirectory() as folder:
            settings = {name: getattr(subject, name) for name in ModelSettings.flags()}
            run = api.train(texts, out=Path(folder), whole_texts=is_whole, **settings)
            assert isinstance(run, api.RunResult)
            found, status = run.sentences(), run.status
        pace = 1000 * status.seconds / found["tokens"].sum()
        first = first or pace
        counts = (len(texts), status.total, status.kept, f"{found['steps'].mean():.1f}")
        yield length, "whole" if is_whole else "by default", *counts, f"{pace:.1f}", f"{pace / first:.2f}"


def joined(lm: LanguageModel, rows: Sequence[Row], tokens: int, count: int) -> list[tuple[str, str]]:
    """Texts of so many tokens, each from the rows of one class. The classes take turns."""
    labels, texts = sorted({row.label for row in rows}), []
    for place in range(count):
        label = labels[place % len(labels)]
        parts = random.Random(place).choices([row.text for row in rows if row.label == label], k=tokens)
        texts.append((lm.tokenizer.decode(lm.encode([" ".join(parts)])[0][:tokens]), label))
    return texts


if __name__ == "__main__":
    main()
