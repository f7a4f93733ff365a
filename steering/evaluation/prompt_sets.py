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
TASKS = "tasks"
OWN = "own"
CHATS = "third turn"
SUBJECTIVE = "subjective"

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
        """Return whether these are the chats that are tried beside the kind that decides."""
        return self.kind == CHATS and not self.decides


def prompt_sets(
    named: Sequence[tuple[str, Sequence[Prompt]]] = (), row_prompts: Sequence[Prompt] = ()
) -> list[PromptSet]:
    """Return the kind that decides, any other kinds, and the chats.

    They come from the `named` lists if there are any, or else from the user's rows, or else from the bundled file.
    """
    if named:
        sets = _named_sets(named)
    elif row_prompts:
        sets = [_set_from_rows(row_prompts)]
    else:
        sets = [bundled_set()]
    if all(prompt_set.kind != CHATS for prompt_set in sets):
        sets.append(_chats(sets[0].test))
    return sets


def bundled_set() -> PromptSet:
    stored = tomllib.loads(BUNDLED.read_text("utf-8"))
    return PromptSet(TASKS, decides=True, sweep=stored["sweep"], test=stored["test"])


def distinct_shuffled(prompts: Iterable[P]) -> list[P]:
    """Return the distinct prompts in the order of their hashes, since a file's first lines are often alike."""
    by_hash = {}
    for prompt in prompts:
        text = prompt if isinstance(prompt, str) else json.dumps(prompt)
        by_hash[hashlib.sha256(text.encode()).digest()] = prompt
    return [by_hash[key] for key in sorted(by_hash)]


def prompt_key(prompt: Prompt) -> str:
    """Return a key that is the same for prompts whose last turns differ only in case, spacing or punctuation."""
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

    mixed: list[Prompt] = [*distinct_shuffled(kinds[deciding])]
    sweep_size = _spare(mixed)
    if sweep_size == 0:
        sweep_size = min(SWEEP_PROMPTS, max(1, len(mixed) // 3))
    sets = [PromptSet(deciding, decides=True, sweep=mixed[:sweep_size], test=mixed[sweep_size:] or mixed)]
    for kind in others:
        sets.append(PromptSet(kind, decides=False, sweep=[], test=[*distinct_shuffled(kinds[kind])]))
    return sets


def _set_from_rows(row_prompts: Sequence[Prompt]) -> PromptSet:
    """Give the user's prompts to the test first and then to the sweep, and fill up both with bundled prompts."""
    bundled = bundled_set()
    row_keys = {prompt_key(prompt) for prompt in row_prompts}
    sweep_filler = [prompt for prompt in bundled.sweep if prompt_key(prompt) not in row_keys]
    test_filler = [prompt for prompt in bundled.test if prompt_key(prompt) not in row_keys]

    for_sweep = _spare(row_prompts)
    sweep = [*row_prompts[:for_sweep], *sweep_filler][: len(bundled.sweep)]
    test = [*row_prompts[for_sweep:], *test_filler][: len(bundled.test)]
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
