"""A page that colours each token of some texts by its score."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from jobs.compare.templates import templates
from steering.errors import InputError
from steering.files import atomic_write

MOST_TEXTS = 2000
MARK = b'id="stylevec-heat-map"'

ScoredText = tuple[float, list[str], list[float]]  # its score, its tokens, and their scores


def require_replaceable(path: Path) -> None:
    if path.exists() and (not path.is_file() or MARK not in path.read_bytes()):
        raise InputError(f"{path} exists and is not a heat map. Name another file with --html.")


def write_heat_map(path: Path, label: str, texts: Sequence[ScoredText], total: int) -> None:
    """Write the page. Its colours are centred on the median score, and saturate for the furthest 5% of tokens."""
    all_scores = []
    for _, _, token_scores in texts:
        all_scores += token_scores
    scores = np.array(all_scores or [0.0])
    middle = float(np.median(scores))
    reach = max(float(np.quantile(abs(scores - middle), 0.95)), 1e-9)
    template = templates().get_template("heat_map.html")
    page = template.render(label=label, texts=texts, total=total, middle=middle, reach=reach)
    with atomic_write(path) as file:
        file.write(page.encode(errors="replace"))
