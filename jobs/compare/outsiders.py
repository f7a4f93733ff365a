"""The vectors that join a comparison from outside the run, by `--against` and `--vector`. They are only read."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

from jobs.run.folder import Run
from jobs.run.methods import METHODS, TRAINED
from jobs.run.same_model import require_present
from jobs.run.styles import read_styles
from jobs.settings import DeviceSettings, values
from steering.errors import InputError
from steering.evaluation.baselines import CONTRAST, PROMPTED, RANDOM, UNSTEERED
from steering.model.architecture import depth
from steering.model.loading import load_config
from steering.style import StyleVector
from steering.vector_files import read_vector

Files = dict[str, tuple[Path, StyleVector]]  # by label


def other_runs(run: Run, paths: Sequence[Path], labels: Sequence[str]) -> dict[str, Run]:
    """By the name of the method that each adds."""
    names = [path.resolve().name for path in paths]
    others = {}
    for path, name in zip(paths, names, strict=True):
        other = Run.open(path)
        if not other.manifest.has_model_of(run.manifest):
            raise InputError(
                f"{path} is a run on {other.manifest.model}, and its vectors cannot steer {run.manifest.model}. "
                "Name a run on the same model with --against."
            )
        if not read_styles(path).get(TRAINED.name, {}).keys() & set(labels):
            raise InputError(
                f"{path} has no trained style vector for any of this run's classes. "
                "Name a finished `stylevec train` on the same classes with --against."
            )
        others[f"{TRAINED.name}@{name if names.count(name) == 1 else path}"] = other
    return others


def other_vectors(run: Run, given: Sequence[tuple[str, str]], settings: DeviceSettings) -> dict[str, Files]:
    """From labels and files, by method. That is the file's name, with more of its path where the name is taken."""
    files = list(dict.fromkeys((label, Path(values.with_home(file)).absolute()) for label, file in given))
    uses, methods = Counter((label, path.stem) for label, path in files), defaultdict[str, Files](dict)
    for label, path in files:
        _require_fit(path, style := read_vector(path), run, settings)
        is_taken = path.stem in (*METHODS, CONTRAST, PROMPTED, RANDOM, UNSTEERED) or path.stem.startswith("trained@")
        name = f"{path.parent.name}/{path.name}" if is_taken else path.stem
        methods[str(path) if uses[label, path.stem] > 1 else name][label] = path, style
    return dict(methods)


def _require_fit(path: Path, style: StyleVector, run: Run, settings: DeviceSettings) -> None:
    require_present(manifest := run.manifest)
    config = load_config(manifest.model, revision=manifest.revision, trust_remote_code=settings.trust_remote_code)
    width, blocks = style.vector.shape[1], depth(config)
    if width != manifest.width or max(style.layers) >= blocks or min(style.layers) < 0:
        raise InputError(
            f"{path} (width {width}, layers {min(style.layers)} to {max(style.layers)}) does not fit {manifest.model} "
            f"(width {manifest.width}, layers 0 to {blocks - 1}). Name a vector that was made for this model."
        )
