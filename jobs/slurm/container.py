"""`--apptainer`: the words that run a command in an image, with all that the job reads and writes bound."""

import csv
import io
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from jobs.run import manifest
from jobs.run.files import paths_in
from jobs.slurm.options import Submittable
from steering.errors import InputError


def checked_image(image: str) -> Path:
    if not (path := Path(image).expanduser().absolute()).exists():
        raise InputError(
            f"There is no image {image}. Name a file that the compute nodes can read, such as one from "
            "`apptainer build stylevec.sif stylevec.def` or `apptainer pull`."
        )
    return path


def mounts(runs: Sequence[Submittable], others: Iterable[Path]) -> list[str]:
    """Values for `--mount`, which unlike `--bind` takes a path with a comma or a colon. Paths stay as they are."""
    named = [*others, *(path for settings in runs for path in _named_by(settings))]
    # A link's target is bound too, such as each file of a model's folder that leads into a cache.
    links = [
        child for path in named if path.is_dir() for child in path.iterdir() if child.is_symlink() and child.exists()
    ]
    paths = {own for path in (*named, *links) for own in (*_spellings(path), path.resolve())} - {Path("/")}
    return [_mount(path) for path in sorted(paths) if paths.isdisjoint(path.parents)]


def _spellings(path: Path) -> Iterator[Path]:
    """The path, and what it becomes as each link is followed. In the image, every one of them must exist."""
    yield (path := Path(os.path.normpath(path.absolute())))
    for link in filter(Path.is_symlink, (path, *path.parents)):
        if (further := Path(os.path.normpath(link.parent / link.readlink() / path.relative_to(link)))).exists():
            yield from _spellings(further)


def _named_by(settings: Submittable) -> list[Path]:
    """Every file and folder that the command names, and the model of a run that exists."""
    words = [word for line in settings.command_line() for word in line[1:]]
    if (settings.folder / manifest.NAME).exists():
        words.append(manifest.Manifest.read(settings.folder).model)
    return [path for word in words for path in paths_in(word)]


def _mount(path: Path) -> str:
    csv.writer(text := io.StringIO(), lineterminator="").writerow(["type=bind", f"src={path}", f"dst={path}"])
    return text.getvalue()
