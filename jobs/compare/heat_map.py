"""A page that colours each token of some texts by its score."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from jobs.compare.report import templates
from steering.errors import InputError
from steering.files import atomic_write

MOST_TEXTS = 2000
MARK = b'id="stylevec-heat-map"'

ScoredText = tuple[float, list[str], list[float]]  # its score, its tokens, and their scores


def require_replaceable(path: Path) -> None:
    if path.exists() and (not path.is_file() or MARK not in path.read_bytes()):
        raise InputError(f"{path} exists and is not a heat map. Name another file with --html.")


def write_heat_map(path: Path, label: str, texts: Sequence[ScoredText], total: int) -> None:
    """The colours are centred on the median token, and are full for the twentieth that lie furthest from it."""
    scores = np.array([value for _, _, values in texts for value in values] or [0.0])
    middle = float(np.median(scores))
    reach = max(float(np.quantile(abs(scores - middle), 0.95)), 1e-9)
    template = templates().get_template("heat_map.html")
    page = template.render(label=label, texts=texts, total=total, middle=middle, reach=reach)
    with atomic_write(path) as file:
        file.write(page.encode(errors="replace"))
