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
    path = Path(image).expanduser().absolute()
    if not path.exists():
        raise InputError(
            f"There is no image {image}. Name a file that the compute nodes can read, such as one from "
            "`apptainer build stylevec.sif stylevec.def` or `apptainer pull`."
        )
    return path


def mounts(runs: Sequence[Submittable], others: Iterable[Path]) -> list[str]:
    """Return the values for `--mount`, which unlike `--bind` takes a path with a comma or a colon.

    Each path is the same inside the image as outside it.
    """
    named = list(others)
    for settings in runs:
        named += _named_by(settings)

    # A link's target is bound too, such as each file of a model's folder that leads into a cache.
    links = []
    for path in named:
        if path.is_dir():
            links += [child for child in path.iterdir() if child.is_symlink() and child.exists()]

    paths: set[Path] = set()
    for path in (*named, *links):
        paths.update(_spellings(path))
        paths.add(path.resolve())
    paths.discard(Path("/"))
    outermost = [path for path in sorted(paths) if paths.isdisjoint(path.parents)]
    return [_mount(path) for path in outermost]


def _spellings(path: Path) -> Iterator[Path]:
    """Yield the path, and what it becomes as each link is followed. In the image, every one of them must exist."""
    path = Path(os.path.normpath(path.absolute()))
    yield path
    for link in filter(Path.is_symlink, (path, *path.parents)):
        target = link.parent / link.readlink()
        followed = Path(os.path.normpath(target / path.relative_to(link)))
        if followed.exists():
            yield from _spellings(followed)


def _named_by(settings: Submittable) -> list[Path]:
    """Return every file and folder that the command names, and the run's model if the run exists."""
    words = [word for line in settings.command_line() for word in line[1:]]
    if (settings.folder / manifest.NAME).exists():
        words.append(manifest.Manifest.read(settings.folder).model)
    return [path for word in words for path in paths_in(word)]


def _mount(path: Path) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="").writerow(["type=bind", f"src={path}", f"dst={path}"])
    return text.getvalue()
