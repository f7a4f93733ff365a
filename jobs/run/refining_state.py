"""`refining/`: for each class under way, its state after the last round. `status` reads it without torch."""

import json
import logging
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import safetensors

from jobs.run.state import checksum
from steering.files import atomic_write

if TYPE_CHECKING:
    from trainer.refining.rounds import State

log = logging.getLogger(__name__)

REFINING = "refining"


class Saved(NamedTuple):
    state: "State"
    seconds: float = 0.0  # these two are the cost so far
    tokens: int = 0


def save_refining(path: Path, task: str, saved: Saved) -> None:
    from safetensors.torch import save

    facts = {"task": task, "rounds": str(len(saved.state.rewards)), "cost": json.dumps(saved[1:])}
    with atomic_write(path) as file:
        file.write(save(saved.state._asdict(), {**facts, "checksum": checksum(saved.state)}))


def load_refining(path: Path, task: str) -> Saved | None:
    """None unless the file is whole, and of this very task."""
    from trainer.refining.rounds import State

    if not path.exists():
        return None
    with suppress(safetensors.SafetensorError, KeyError, ValueError), safetensors.safe_open(path, "pt") as file:
        state, facts = State(*map(file.get_tensor, State._fields)), file.metadata() or {}
        if (facts["task"], facts["checksum"]) == (task, checksum(state)):
            return Saved(state, *json.loads(facts["cost"]))
    log.warning("%s is damaged, or of other settings or another starting vector. That class begins again.", path)
    return None


def saved_rounds(run: Path) -> int:
    """Of all classes. A finished one counts a round more."""
    count = 0
    for path in (*run.glob(f"{REFINING}/*.safetensors"), *run.glob("styles/refined/*.safetensors")):
        with suppress(safetensors.SafetensorError, OSError, KeyError), safetensors.safe_open(path, "numpy") as file:
            count += int((file.metadata() or {})["rounds"]) + (path.parent.name != REFINING)
    return count
