"""The prompts of a comparison, by kind. Those of the sweep make every choice, and those of the test check it."""

import hashlib
import json
import re
import tomllib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path
from typing import TypeVar

from steering.model.chat import SYSTEM
from steering.model.prompts import Prompt, as_chat, last_turn

P = TypeVar("P", bound=Prompt)

BUNDLED = Path(__file__).with_name("prompts.toml")

# The kinds of prompt, beside those that a user's files name.
TASKS, OWN, CHATS, SUBJECTIVE = "tasks", "own", "third turn", "subjective"

ENOUGH_TEST_PROMPTS = 16
SWEEP_PROMPTS = 12
TEST_CHATS = 8


@dataclass(frozen=True)
class PromptSet:
    kind: str
    decides: bool  # whether strengths and verdicts go by this kind
    sweep: list[Prompt]  # only the kind that decides has any
    test: list[Prompt]

    @property
    def is_added_chats(self) -> bool:
        """Whether these are the chats that are tried beside the kind that decides."""
        return self.kind == CHATS and not self.decides


def prompt_sets(named: Sequence[tuple[str, Sequence[Prompt]]] = (), own: Sequence[Prompt] = ()) -> list[PromptSet]:
    """Return the kind that decides, any other kinds, and the chats.

    They are the `named` lists if there are any, or else the `own` prompts of the user's rows, or else the bundled ones.
    """
    if named:
        sets = _named_sets(named)
    elif own:
        sets = [_own_set(own)]
    else:
        sets = [bundled_set()]
    if all(prompts.kind != CHATS for prompts in sets):
        sets.append(_chats(sets[0].test))
    return sets


def bundled_set() -> PromptSet:
    stored = tomllib.loads(BUNDLED.read_text("utf-8"))
    return PromptSet(TASKS, decides=True, sweep=stored["sweep"], test=stored["test"])


def shuffled(prompts: Iterable[P]) -> list[P]:
    """Each once, in the order of their hashes, since a file's first lines are often alike."""
    by_hash = {}
    for prompt in prompts:
        text = prompt if isinstance(prompt, str) else json.dumps(prompt)
        by_hash[hashlib.sha256(text.encode()).digest()] = prompt
    return [by_hash[key] for key in sorted(by_hash)]


def prompt_key(prompt: Prompt) -> str:
    """The same for prompts whose last turns differ only in case, spacing or punctuation."""
    words = re.findall(r"\w+", last_turn(prompt).casefold())
    return hashlib.sha256(" ".join(words).encode()).hexdigest()[:10]


def transcript(prompt: Prompt) -> str:
    """Return the prompt as a reader is shown it. A system prompt is private, and is left out."""
    if isinstance(prompt, str):
        return prompt
    return "\n".join(f"{turn['role']}: {turn['content']}" for turn in prompt if turn["role"] != SYSTEM)


def _named_sets(named: Sequence[tuple[str, Sequence[Prompt]]]) -> list[PromptSet]:
    """A list's name is its kind. The subjective kind decides, or else the first."""
    kinds: dict[str, list[Prompt]] = {}
    for name, prompts in named:
        kind = SUBJECTIVE if SUBJECTIVE in name.lower() else name
        kinds.setdefault(kind, []).extend(prompts)
    deciding, *others = sorted(kinds, key=lambda kind: kind != SUBJECTIVE)

    mixed: list[Prompt] = [*shuffled(kinds[deciding])]
    count = _spare(mixed) or min(SWEEP_PROMPTS, max(1, len(mixed) // 3))
    first = PromptSet(deciding, decides=True, sweep=mixed[:count], test=mixed[count:] or mixed)
    return [first, *(PromptSet(kind, decides=False, sweep=[], test=[*shuffled(kinds[kind])]) for kind in others)]


def _own_set(own: Sequence[Prompt]) -> PromptSet:
    """The test has the first call on the user's prompts, and bundled ones fill up both parts."""
    bundled = bundled_set()
    count = _spare(own)
    own_keys = {prompt_key(prompt) for prompt in own}
    spare_sweep = [prompt for prompt in bundled.sweep if prompt_key(prompt) not in own_keys]
    spare_test = [prompt for prompt in bundled.test if prompt_key(prompt) not in own_keys]
    sweep = [*own[:count], *spare_sweep][: len(bundled.sweep)]
    test = [*own[count:], *spare_test][: len(bundled.test)]
    return PromptSet(OWN, decides=True, sweep=sweep, test=test)


def _spare(prompts: Sequence[Prompt]) -> int:
    """Return how many of the prompts the sweep may have and still leave the test enough."""
    return min(SWEEP_PROMPTS, max(0, len(prompts) - ENOUGH_TEST_PROMPTS))


def _chats(prompts: Sequence[Prompt]) -> PromptSet:
    """Put test prompts after two plain exchanges. A prompt that is a chat already needs none."""
    openings = tomllib.loads(BUNDLED.read_text("utf-8"))["openings"]
    single = [prompt for prompt in prompts if isinstance(prompt, str)][:TEST_CHATS]
    chats: list[Prompt] = [as_chat([*opening, prompt]) for opening, prompt in zip(cycle(openings), single)]
    return PromptSet(CHATS, decides=False, sweep=[], test=chats)
