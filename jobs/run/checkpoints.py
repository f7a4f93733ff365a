"""Checkpoints of unfinished work. `status` reads their metadata without torch.

`state/` has the optimiser state of unfinished sentences by id, so that any worker can go on with any of them.
`refining/` has the state after the last round for each class that is being refined.
"""

import json
import logging
import zlib
from collections.abc import Container, Iterable, Iterator, Mapping, Set
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import safetensors

from jobs.run.files import Gone, Identity, is_gone, set_aside, unless_gone
from jobs.run.style_files import style_path
from steering.errors import InputError
from steering.files import atomic_write

if TYPE_CHECKING:
    from torch import Tensor

    from trainer.refining import refiner
    from trainer.update import TrainingState

log = logging.getLogger(__name__)

REFINING = "refining"


def save_state(run: Identity, worker: str, states: Mapping[str, "TrainingState"]) -> None:
    """Replace this worker's file."""
    from safetensors.torch import save

    from trainer.update import TrainingState

    path = run.folder / "state" / f"{worker}.safetensors"
    if not states:
        path.unlink(missing_ok=True)
        return
    stacked = TrainingState.stacked(states.values())
    steps = json.dumps(dict(zip(states, stacked.steps.tolist(), strict=True)))
    data = save(stacked._asdict(), {"run": run.id or "", "steps": steps, "checksum": checksum(stacked)})
    run.require_current()
    with unless_gone(), atomic_write(path) as file:  # another worker may be removing the empty folder
        file.write(data)


def load_state(run: Identity, wanted: Container[str]) -> dict[str, "TrainingState"]:
    """Return the most advanced saved state of each wanted id."""
    from trainer.update import TrainingState

    states: dict[str, TrainingState] = {}
    for path, steps in _steps_by_file(run).items():
        if not any(key in wanted for key in steps):
            continue
        with unless_gone(), _opened(run, path, "pt") as file:
            stacked = TrainingState(*map(file.get_tensor, TrainingState._fields))
            metadata = file.metadata()
            if checksum(stacked) != metadata["checksum"]:
                raise ValueError("the tensors are not those that were saved")
            current_steps = json.loads(metadata["steps"])  # its worker may have saved again since `steps` was read
            for row, (key, count) in enumerate(current_steps.items()):
                if key in wanted and (key not in states or count > states[key].steps):
                    states[key] = stacked.only([row])
    return states


def unfinished_steps(run: Identity, done: Set[str]) -> dict[str, int]:
    """Return the most steps that any file has saved for each unfinished sentence."""
    saved_steps: list[tuple[str, int]] = []
    for steps in _steps_by_file(run).values():
        saved_steps += steps.items()
    return {key: count for key, count in sorted(saved_steps) if key not in done}  # an id's highest count comes last


def prune_state(run: Identity, done: Set[str]) -> None:
    """Delete each file whose sentences have all ended, or are further on in another file, and then the empty folder."""
    furthest = unfinished_steps(run, done)
    for path, steps in _steps_by_file(run).items():
        if all(key in done or count < furthest.get(key, 0) for key, count in steps.items()):
            with unless_gone():
                path.unlink()
    with suppress(OSError):
        (run.folder / "state").rmdir()


def _steps_by_file(run: Identity) -> dict[Path, dict[str, int]]:
    files = {}
    for path in sorted(run.folder.glob("state/*.safetensors")):
        with unless_gone(), _opened(run, path, "numpy") as file:
            files[path] = json.loads((file.metadata() or {})["steps"])
    return files


@contextmanager
def _opened(run: Identity, path: Path, framework: str) -> Iterator[Any]:
    """Open a state file. Raise `Gone` if it was deleted, or is torn or another run's and so was set aside."""
    try:
        with safetensors.safe_open(path, framework) as file:
            run.require_own(path, (file.metadata() or {}).get("run"))
            yield file
    except InputError:
        raise
    except (safetensors.SafetensorError, KeyError, ValueError) as error:
        set_aside(path)
        raise Gone from error
    except (OSError, RuntimeError) as error:
        with unless_gone():  # safetensors' errors have no errno, so the file system is asked
            path.stat()
            if not is_gone(error):
                raise
        raise Gone from error


def checksum(state: "Iterable[Tensor]") -> str:
    """Return each tensor's CRC. safetensors has none, and a zeroed block would read as sentences with no loss."""
    return ",".join(str(zlib.crc32(values.contiguous().numpy().data)) for values in state)


class RefiningCheckpoint(NamedTuple):
    state: "refiner.RefiningState"
    seconds: float = 0.0  # so far


def save_refining(path: Path, task: str, template: str, saved: RefiningCheckpoint) -> None:
    from safetensors.torch import save

    state = saved.state
    metadata = {
        "task": task,
        "template": template,
        "checksum": checksum([state.vector]),
        "rounds": str(state.rounds),
        "seconds": str(saved.seconds),
        "state": json.dumps({name: value for name, value in vars(state).items() if name != "vector"}),
    }
    with atomic_write(path) as file:
        file.write(save({"vector": state.vector}, metadata))


def load_refining(path: Path, task: str, template: str) -> RefiningCheckpoint | None:
    """Return the checkpoint, or None unless the file is intact and has this task and chat template."""
    from trainer.refining.refiner import RefiningState

    if not path.exists():
        return None
    damage = (safetensors.SafetensorError, KeyError, ValueError, TypeError)
    with suppress(*damage), safetensors.safe_open(path, "pt") as file:
        vector = file.get_tensor("vector")
        metadata = file.metadata() or {}
        is_same_work = metadata["task"] == task and metadata["template"] == template
        if is_same_work and metadata["checksum"] == checksum([vector]):
            state = RefiningState(vector, **json.loads(metadata["state"]))
            return RefiningCheckpoint(state, float(metadata["seconds"]))
    log.warning(
        "%s is damaged, or was begun with another version, settings, chat template or starting vector. "
        "That class begins again.",
        path,
    )
    return None


def refining_checkpoint(run: Path, label: str) -> Path:
    return run / REFINING / style_path(run, "", label).name


def rounds_in(path: Path) -> tuple[int, float]:
    """Return the rounds that a checkpoint of refining has saved, and the seconds that they took."""
    with suppress(safetensors.SafetensorError, OSError, KeyError), safetensors.safe_open(path, "numpy") as file:
        metadata = file.metadata() or {}
        return int(metadata["rounds"]), float(metadata.get("seconds", 0))
    return 0, 0.0
