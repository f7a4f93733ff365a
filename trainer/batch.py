"""The rows in training, kept as stacked tensors while rows come and go."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor

from steering.model.sentences import Sentence
from trainer.update import State


class Batch(NamedTuple):
    sentences: list[Sentence]
    prefix: list[Tensor]  # for each row, the work that no vector changes
    state: State

    def joined(self, other: Self) -> "Batch":
        return Batch(self.sentences + other.sentences, self.prefix + other.prefix, stack([self.state, other.state]))

    def only(self, rows: list[int]) -> "Batch":
        return Batch([self.sentences[row] for row in rows], [self.prefix[row] for row in rows], pick(self.state, rows))


def pick(state: State, rows: list[int] | slice) -> State:
    return State(*(values[rows] for values in state))


def stack(states: Sequence[State]) -> State:
    return State(*(torch.cat(parts) for parts in zip(*states, strict=True)))


def moved(state: State, device: torch.device | str) -> State:
    return State(*(values.to(device) for values in state))
