"""How much disk a job will need."""

import logging
import shutil
from collections.abc import Sequence

from jobs.run.folder import Run
from jobs.run.parts import MERGED_BYTES
from jobs.run.tally import tally
from jobs.settings import Stage
from steering.errors import InputError

log = logging.getLogger(__name__)

ROW_BYTES = 160  # besides the vector: id, text, tokens and the footer's index


def require_room(runs: Sequence[tuple[Run, Sequence[Stage]]]) -> None:
    """For runs in one folder, each with the stages that it is to do."""
    left = [(run.manifest, (own := tally(run, stage)).total - own.done) for run, stages in runs for stage in stages]
    vectors = sum(count for _, count in left)
    growth = sum(count * (4 * len(manifest.layers) * manifest.width + ROW_BYTES) for manifest, count in left)
    spare = min(growth, MERGED_BYTES)
    path = runs[0][0].path.absolute()
    free = shutil.disk_usage(next(folder for folder in (path, *path.parents) if folder.exists())).free
    text = f"The job adds {vectors:,} vectors, about {_size(growth)}, and needs {_size(spare)} more to merge files"
    if growth + spare > free:
        raise InputError(f"{text}, but {_size(free)} is free. Make room, lower --limit, or give another --out.")
    log.info("%s. The disk has %s free; a quota may allow less.", text, _size(free))


def _size(count: int) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:.3g} MB"
