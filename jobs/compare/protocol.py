"""What the settings ask of a comparison, checked before any weights load."""

import unicodedata
from collections.abc import Sequence
from pathlib import Path

from jobs.corpus.prompts import prompts_by_name
from jobs.report.comparison import Protocol
from jobs.run.folder import Run
from jobs.run.methods import TRAINED
from jobs.run.styles import read_styles
from jobs.settings import ComparisonSettings
from jobs.wording import listed, printable
from steering.errors import InputError
from steering.evaluation.baselines import default_request
from steering.evaluation.encoders import classifier_labels, encoder_config
from steering.evaluation.judges import EMBEDDING, VADER, label_weights
from steering.evaluation.prompt_sets import prompt_sets
from steering.evaluation.scores import BUDGET
from steering.model.prompts import read_template


def check_files(settings: ComparisonSettings) -> None:
    """What can be checked before the run's classes are known."""
    prompts_by_name(settings.prompts)
    read_template(settings.prompt_template or "none")
    encoder_config(settings.embedding_model)
    for name in set(settings.judge) - {EMBEDDING, VADER}:
        classifier_labels(name)
    for path in settings.against:
        Run.open(path)


def models_needed(settings: ComparisonSettings) -> list[str]:
    """The hub models that a comparison loads, besides the run's own."""
    names = [settings.embedding_model, *(name for name in settings.judge if name not in (EMBEDDING, VADER))]
    return [name for name in dict.fromkeys(names) if not Path(name).exists()]


def checked_protocol(run: Run, settings: ComparisonSettings) -> Protocol:
    labels = sorted(run.recording_selection["label"].unique().to_pylist())
    if len(labels) < 2:
        raise InputError(f"{run.path} has fewer than two classes. Extend it with a larger --limit.")
    judge_labels = _by_label("--judge-labels", settings.judge_labels, labels)
    for name in set(settings.judge) - {EMBEDDING}:
        label_weights(name, labels, judge_labels)
    contrast = {label: label for label in labels} | _by_label("--contrast", settings.contrast, labels)
    if len(set(contrast.values())) < 2:
        raise InputError("--contrast gives every class the same text. Give each its own, such as positive=love.")
    other_runs(run, settings.against, labels)
    as_given = ("strengths", "max_new_tokens", "system", "prompt_template", "embedding_model")
    return Protocol(
        prompts=prompt_sets(prompts_by_name(settings.prompts)),
        budget=BUDGET,
        contrast=contrast,
        ask={label: default_request(label) for label in labels} | _by_label("--ask", settings.ask, labels),
        judge_labels=judge_labels,
        **{name: getattr(settings, name) for name in as_given},
    )


def _by_label(flag: str, assignments: Sequence[str], labels: Sequence[str]) -> dict[str, str]:
    known, values = {label.casefold(): label for label in labels}, dict[str, str]()
    for text in (unicodedata.normalize("NFC", assignment).strip() for assignment in assignments):
        splits = [(text[:at].strip().casefold(), text[at + 1 :].strip()) for at, c in enumerate(text[:-1]) if c == "="]
        if not (found := [(known[name], value) for name, value in splits if name in known]):
            raise InputError(f"{flag} {text!r} names no class. Choose from: {printable(listed(labels))}.")
        values.update(found[-1:])
    return values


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
