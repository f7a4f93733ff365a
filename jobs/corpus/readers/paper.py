"""The three corpora of Konen et al., in the files that their authors publish."""

from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

from jobs.corpus.files import name_of
from jobs.corpus.options import Options
from jobs.corpus.readers.delimited import split_rows
from jobs.corpus.readers.plain_text import read_lines, read_text
from jobs.corpus.source import Source
from steering.errors import InputError

_YELP = {
    f"sentiment.{split}.{digit}": label
    for split in ("train", "dev", "test")
    for digit, label in enumerate(("negative", "positive"))
}
_SHAKESPEARE = {
    f"{split}.{label}.nltktok": label for split in ("train", "valid", "test") for label in ("modern", "original")
}
_GOEMOTIONS = ("train.tsv", "dev.tsv", "test.tsv")
_BASIC_EMOTIONS = {"anger", "disgust", "fear", "joy", "sadness", "surprise"}


def _read_class_files(labels_by_file: dict[str, str], folder: Path, options: Options) -> list[Source]:
    paths = _present(folder, labels_by_file)
    return [read_lines(read_text(path, options), labels_by_file[path.name]) for path in paths]


def _read_goemotions(folder: Path, options: Options) -> list[Source]:
    paths = _present(folder, _GOEMOTIONS)
    (emotions_file,) = _present(folder, ["emotions.txt"])
    names = read_text(emotions_file, options).text.split()
    emotions = {str(number): name for number, name in enumerate(names)}
    return [_read_comments(path, emotions, options) for path in paths]


def _read_comments(path: Path, emotions: dict[str, str], options: Options) -> Source:
    file = read_text(path, options)
    source = file.source("GoEmotions")
    for number, cells in split_rows(source, file.lines(), "\t"):
        if cells == [""]:
            continue
        ids = cells[1].split(",") if len(cells) == 3 else []
        if not ids or not set(ids) <= emotions.keys():
            raise InputError(
                f"{source.at(number)} is not a text, ids from emotions.txt and a comment id, with tabs between. "
                "Fetch the original files again."
            )
        if len(ids) == 1 and emotions[ids[0]] not in _BASIC_EMOTIONS:
            source.skip("not one of the six emotions", number, cells[0])
        else:
            source.add(number, cells[0], [emotions[id_] for id_ in ids])
    return source


def _present(folder: Path, names: Iterable[str]) -> list[Path]:
    """Return those of the named files that the folder has, which must be at least one."""
    paths = [folder / name for name in names if (folder / name).exists()]
    if paths:
        return paths
    problem = "has none of the files needed" if folder.is_dir() else "is not a folder"
    raise InputError(f"{name_of(folder)} {problem}. Give the folder that holds {' or '.join(names)}.")


READERS: dict[str, Callable[[Path, Options], list[Source]]] = {
    "yelp": partial(_read_class_files, _YELP),
    "goemotions": _read_goemotions,
    "shakespeare": partial(_read_class_files, _SHAKESPEARE),
}
