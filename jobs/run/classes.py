"""From the names that a user types to a run's classes."""

import unicodedata

from jobs.run.folder import Run
from jobs.wording import listed, printable
from steering.errors import InputError


def known_classes(run: Run) -> dict[str, str]:
    """The labels, in order, by their folded names."""
    return {folded(label): label for label in sorted(run.recording_selection["label"].unique().to_pylist())}


def named_classes(flag: str, names: list[str], known: dict[str, str]) -> list[str]:
    for name in (name for name in names if folded(name) not in known):
        raise no_class(flag, name, known)
    return sorted({known[folded(name)] for name in names})


def folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).strip().casefold()


def no_class(flag: str, text: str, known: dict[str, str]) -> InputError:
    return InputError(f"{flag} {text!r} names no class. Choose from: {printable(listed(known.values()))}.")
