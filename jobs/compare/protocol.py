"""What the settings ask of a comparison, checked before any weights load."""

import logging
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

from jobs.compare.candidates import model_of, other_runs, other_vectors
from jobs.compare.comparison import Protocol
from jobs.compare.held_out import own_prompts
from jobs.compare.pairs import held_out_pairs
from jobs.corpus.prompts import prompts_by_name, read_facts
from jobs.run.folder import Run, folded, known_classes, named_classes, no_class
from jobs.run.styles import seen_in_refining
from jobs.settings import AnswerSettings, CompareSettings, ComparisonSettings
from steering.errors import InputError
from steering.evaluation.chat_judge import CHAT
from steering.evaluation.class_names import default_request, has_words
from steering.evaluation.encoders import classifier_labels, encoder_config
from steering.evaluation.facts import Fact, fact_set
from steering.evaluation.judges import FITTED, VADER, label_weights
from steering.evaluation.prompt_sets import prompt_key, prompt_sets
from steering.evaluation.scores import BUDGET
from steering.evaluation.skills import exercise_set
from steering.model.edits import ADD
from steering.model.loading import load_config
from steering.model.prompts import Prompt, read_template

log = logging.getLogger(__name__)

T = TypeVar("T")

MOST_CLASSES = 100
SHARES_REMOVED = (0.5, 1.0)


def check_files(settings: ComparisonSettings) -> None:
    """What can be checked before the run's classes are known."""
    prompts_by_name(settings.prompts)
    _facts(settings)
    if settings.pairs and not settings.pairs.exists():
        raise InputError(f"Cannot read pairs from {settings.pairs}. Check the path.")
    read_template(settings.prompt_template or "none")
    encoder_config(settings.embedder)
    for name in _classifiers(settings):
        classifier_labels(name)
    for name in _chat_judges(settings):
        load_config(name, trust_remote_code=settings.trust_remote_code)
    for path in settings.against:
        Run.open(path)


def models_needed(settings: AnswerSettings) -> list[str]:
    """The hub models that comparing or refining loads, besides the run's own."""
    judges = _classifiers(settings) + _chat_judges(settings) if isinstance(settings, ComparisonSettings) else []
    names = [settings.embedder, *judges]
    return [name for name in dict.fromkeys(names) if not Path(name).exists()]


class Classes(NamedTuple):
    """What a comparison knows of its classes, from a run or from the flags."""

    known: dict[str, str]  # all labels, by their folded names
    labels: list[str]  # those that the judges tell apart
    steered: list[str]  # unless --toward names others
    descriptions: Mapping[str, str] | None = None


def checked_protocol(run: Run, settings: ComparisonSettings) -> Protocol:
    known = known_classes(run)
    labels = _labels(run, settings)
    steered = [label for label in labels if label != run.neutral]
    other_runs(run, settings.against, labels)
    other_vectors(by_label("--vector", settings.vector, known, labels), model_of(run), settings)
    if settings.pairs:
        held_out_pairs(run, labels, settings.pairs)

    seen = seen_in_refining(run, labels)
    of_the_rows = [] if settings.prompts else own_prompts(run)
    row_prompts = [prompt for prompt in of_the_rows if prompt_key(prompt) not in seen]
    return protocol_for(settings, Classes(known, labels, steered, run.manifest.descriptions), row_prompts, seen)


def protocol_for(
    settings: ComparisonSettings, classes: Classes, row_prompts: Sequence[Prompt] = (), seen: Collection[str] = ()
) -> Protocol:
    """`row_prompts` are those of the user's rows, and `seen` has the keys of those that refining has read."""
    known, labels = classes.known, classes.labels
    toward = named_classes("--toward", list(settings.toward), {folded(label): label for label in labels})
    judge_labels = dict(by_label("--judge-labels", settings.judge_labels, known, labels))
    for name in {*_classifiers(settings), *({VADER} & set(settings.judges))}:
        label_weights(name, labels, judge_labels)

    given = dict(by_label("--contrast", settings.contrast, known, labels))
    contrast = {label: label for label in labels} | given
    if len(set(contrast.values())) < 2:
        raise InputError("--contrast gives every class the same text. Give each its own, such as positive=love.")

    named = [(name, _unseen(prompts, prompts, seen)) for name, prompts in prompts_by_name(settings.prompts)]
    prompts = prompt_sets(named, row_prompts)
    row_keys = {prompt_key(prompt) for prompt in row_prompts}
    facts = _facts(settings)
    mode = settings.mode or ADD
    if mode != ADD and any(isinstance(value, str) or value < 0 for value in settings.strengths or ()):
        raise InputError(f"With --mode {mode}, a strength is the share that is taken out. Give some such as 0.5,1.")
    strengths = settings.strengths or (() if mode == ADD else SHARES_REMOVED)
    as_given = ("answer_only", "system", "prompt_template", "thinking")
    return Protocol(
        prompts=prompts,
        own_test_prompts=sum(prompt_key(prompt) in row_keys for prompt in prompts[0].test),
        facts=fact_set(_unseen(facts, [fact.question for fact in facts], seen)),
        exercises=exercise_set(),
        budget=BUDGET,
        contrast=contrast if all(label in given or has_words(label) for label in labels) else {},
        toward=toward or classes.steered,
        ask=requests_for(settings, known, labels, classes.descriptions),
        judge_labels=judge_labels,
        strengths=tuple(value for value in strengths if not isinstance(value, str)) or None,
        shares=tuple(float(value[:-1]) / 100 for value in strengths if isinstance(value, str)) or None,
        mode=mode,
        max_new_tokens=settings.answer_tokens,
        embedding_model=settings.embedder,
        **{name: getattr(settings, name) for name in as_given},
    )


def requests_for(
    settings: AnswerSettings, known: dict[str, str], labels: Sequence[str], descriptions: Mapping[str, str] | None
) -> dict[str, str]:
    """The words that ask for each class's style. They are empty where there are none."""
    requests = {label: (descriptions or {}).get(label) or default_request(label) for label in labels}
    return requests | dict(by_label("--ask", settings.ask, known, labels))


def by_label(
    flag: str, assignments: Sequence[str], known: dict[str, str], compared: Sequence[str]
) -> list[tuple[str, str]]:
    """Each CLASS=VALUE as a label and a value. Those for `known` classes that are not compared are left out."""
    values: list[tuple[str, str]] = []
    for text in map(str.strip, assignments):
        splits = [(folded(text[:at]), text[at + 1 :].strip()) for at, char in enumerate(text[:-1]) if char == "="]
        if not (found := [(known[name], value) for name, value in splits if name in known]):
            raise no_class(flag, text, known)
        values.append(found[-1])
    return [(label, value) for label, value in values if label in compared]


def _labels(run: Run, settings: ComparisonSettings) -> list[str]:
    labels = list((known := known_classes(run)).values())
    if len(labels) < 2:
        raise InputError(f"{run.path} has fewer than two classes. Extend it with a larger --limit.")
    if isinstance(settings, CompareSettings) and settings.classes:
        names = [name for name in settings.classes.split(",") if name.strip()]
        if len(labels := named_classes("--classes", names, known)) < 2:
            raise InputError("--classes must name at least two classes, since a judge tells one from the others.")
    if len(labels) > MOST_CLASSES:
        raise InputError(
            f"{len(labels):,} classes are more than the {MOST_CLASSES} that a comparison takes, at minutes for each. "
            "`stylevec train` takes any number, and `stylevec compare RUN --classes A,B` then compares some."
        )
    return labels


def _facts(settings: ComparisonSettings) -> list[Fact]:
    return [Fact.of(*row) for row in read_facts(settings.facts)] if settings.facts else []


def _unseen(items: list[T], texts: Sequence[Prompt], seen: Collection[str]) -> list[T]:
    """A refined vector is not graded on what it has practised."""
    left = [item for item, text in zip(items, texts, strict=True) if prompt_key(text) not in seen]
    if items and not left:
        raise InputError("A file of --prompts or --facts has only what the vectors were refined on. Give other ones.")
    if len(left) < len(items):
        log.warning("%d of the prompts or questions were used in refining, and are left out.", len(items) - len(left))
    return left


def _classifiers(settings: ComparisonSettings) -> list[str]:
    return [name for name in settings.judges if name not in (*FITTED, VADER) and not name.startswith(CHAT)]


def _chat_judges(settings: ComparisonSettings) -> list[str]:
    return [name.removeprefix(CHAT) for name in settings.judges if name.startswith(CHAT)]
