"""A run's refined vectors, and how they stand to the vectors that they began as."""

import hashlib
from collections.abc import Container

from jobs.run.folder import Run
from jobs.run.methods import REFINED
from jobs.run.styles import read_styles
from steering.style import StyleVector


def refined_styles(run: Run) -> dict[str, StyleVector]:
    """By label."""
    found = read_styles(run.path, REFINED.name).get(REFINED.name, {})
    return {label: style for label, style in found.items() if "start_digest" in style.metadata}


def digest_of(style: StyleVector) -> str:
    return hashlib.sha256(style.vector.numpy().tobytes()).hexdigest()[:16]


def is_current(run: Run, refined: StyleVector) -> bool:
    """Whether the vector that it started from is still the run's."""
    start = read_styles(run.path).get(refined.metadata["started_from"], {}).get(refined.label)
    return start is not None and digest_of(start) == refined.metadata["start_digest"]


def seen_in_refining(run: Run, labels: Container[str]) -> set[str]:
    """The keys of the prompts and questions."""
    styles = (style for label, style in refined_styles(run).items() if label in labels)
    return {key for style in styles for key in style.metadata["seen_prompts"].split()}
