"""What the flags ask of a comparison, checked before any weights load."""

import unicodedata
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from jobs.run import corpus_file, manifest
from jobs.run.folder import Run
from jobs.run.styles import read_styles
from jobs.wording import listed, printable
from steering.errors import InputError
from steering.evaluation.baselines import default_request
from steering.evaluation.encoders import classifier_labels, encoder_config
from steering.evaluation.judges import EMBEDDING, VADER, label_weights
from steering.evaluation.prompt_sets import PromptSet, prompt_sets
from steering.model.prompts import read_template


@dataclass(frozen=True)
class Protocol:
    labels: list[str]
    prompts: list[PromptSet]
    contrast: dict[str, str]  # these three by label
    requests: dict[str, str]
    judge_labels: dict[str, str]
    others: dict[str, Run]  # by the name of the method that each adds

    @classmethod
    def checked(cls, run: Run, args: Namespace) -> Self:
        labels = sorted(run.recording_selection["label"].unique().to_pylist())
        if len(labels) < 2:
            raise InputError(f"{run.path} has fewer than two classes. Extend it with a larger --limit.")
        judge_labels = _by_label("--judge-labels", args.judge_labels, labels)
        for name in set(args.judge) - {EMBEDDING}:
            label_weights(name, labels, judge_labels)
        contrast = {label: label for label in labels} | _by_label("--contrast", args.contrast, labels)
        if len(set(contrast.values())) < 2:
            raise InputError("--contrast gives every class the same text. Give each its own, such as positive=love.")
        requests = {label: default_request(label) for label in labels} | _by_label("--ask", args.ask, labels)
        others = _others(run, args.against, labels)
        return cls(labels, prompt_sets(args.prompts), contrast, requests, judge_labels, others)


def check_flags(args: Namespace) -> None:
    prompt_sets(args.prompts)
    read_template(args.prompt_template or "none")
    encoder_config(args.embedding_model)
    for name in set(args.judge) - {EMBEDDING, VADER}:
        classifier_labels(name)
    for path in args.against:
        Run.open(path)
    folder = getattr(args, "run", None)
    if folder and (folder / manifest.NAME).exists() and corpus_file.is_whole(folder):
        Protocol.checked(Run.open(folder), args)


def _by_label(flag: str, assignments: Sequence[str], labels: Sequence[str]) -> dict[str, str]:
    known, values = {label.casefold(): label for label in labels}, dict[str, str]()
    for text in (unicodedata.normalize("NFC", assignment).strip() for assignment in assignments):
        splits = [(text[:at].strip().casefold(), text[at + 1 :].strip()) for at, c in enumerate(text[:-1]) if c == "="]
        if not (found := [(known[name], value) for name, value in splits if name in known]):
            raise InputError(f"{flag} {text!r} names no class. Choose from: {printable(listed(labels))}.")
        values.update(found[-1:])
    return values


def _others(run: Run, paths: Sequence[Path], labels: Sequence[str]) -> dict[str, Run]:
    names = [path.resolve().name for path in paths]
    others = {}
    for path, name in zip(paths, names, strict=True):
        other = Run.open(path)
        if (other.manifest.model, other.manifest.width) != (run.manifest.model, run.manifest.width):
            raise InputError(
                f"{path} is a run on {other.manifest.model}, and its vectors cannot steer {run.manifest.model}. "
                "Name a run on the same model with --against."
            )
        if not read_styles(path).get("trained", {}).keys() & set(labels):
            raise InputError(
                f"{path} has no trained style vector for any of this run's classes. "
                "Name a finished `stylevec train` on the same classes with --against."
            )
        others[f"trained@{name if names.count(name) == 1 else path}"] = other
    return others
