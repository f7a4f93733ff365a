"""What the settings ask of a comparison, checked before any weights load."""

import logging
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

from jobs.compare.candidates import model_of, other_runs, other_vectors
from jobs.compare.comparison import ComparisonProtocol
from jobs.compare.held_out import own_prompts
from jobs.compare.pairs import held_out_pairs
from jobs.corpus.prompts import prompts_by_name, read_facts
from jobs.run.folder import Run, folded, known_classes, named_classes, no_class
from jobs.run.styles import seen_in_refining
from jobs.settings import AnswerSettings, CompareSettings, ComparisonSettings
from steering.errors import InputError
from steering.evaluation.chat_judge import CHAT
from steering.evaluation.class_names import default_request, is_meaningful_name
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
    """Check the files and models that the settings name, which is possible before the run's classes are known."""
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
    """Return the hub models that comparing or refining loads, besides the run's own."""
    names = [settings.embedder]
    if isinstance(settings, ComparisonSettings):
        names += _classifiers(settings) + _chat_judges(settings)
    return [name for name in dict.fromkeys(names) if not Path(name).exists()]


class Classes(NamedTuple):
    """What a comparison knows of its classes, from a run or from the flags."""

    known: dict[str, str]  # all labels, by their folded names
    labels: list[str]  # those that the judges tell apart
    steered: list[str]  # those to steer toward, unless --toward names others
    descriptions: Mapping[str, str] | None = None


def checked_protocol(run: Run, settings: ComparisonSettings) -> ComparisonProtocol:
    known = known_classes(run)
    labels = _labels(run, settings)
    steered = [label for label in labels if label != run.neutral]

    # These are read here only so that bad input is refused before the model loads.
    other_runs(run, settings.against, labels)
    other_vectors(parse_class_values("--vector", settings.vector, known, labels), model_of(run), settings)
    if settings.pairs:
        held_out_pairs(run, labels, settings.pairs)

    seen = seen_in_refining(run, labels)
    held_out_prompts = [] if settings.prompts else own_prompts(run)
    row_prompts = [prompt for prompt in held_out_prompts if prompt_key(prompt) not in seen]
    classes = Classes(known, labels, steered, run.manifest.descriptions)
    return protocol_for(settings, classes, row_prompts, seen)


def protocol_for(
    settings: ComparisonSettings, classes: Classes, row_prompts: Sequence[Prompt] = (), seen: Collection[str] = ()
) -> ComparisonProtocol:
    """Return the protocol that the settings ask for.

    `row_prompts` are the prompts of the user's rows, and `seen` has the keys of the prompts that refining has read.
    """
    known = classes.known
    labels = classes.labels
    toward = named_classes("--toward", list(settings.toward), {folded(label): label for label in labels})
    judge_labels = _judge_labels(settings, classes)
    contrast = _contrast_texts(settings, classes)

    named_prompts = [(name, _unseen(prompts, prompts, seen)) for name, prompts in prompts_by_name(settings.prompts)]
    prompts = prompt_sets(named_prompts, row_prompts)
    row_keys = {prompt_key(prompt) for prompt in row_prompts}
    facts = _facts(settings)
    mode = settings.mode or ADD
    strengths, shares = _strengths_and_shares(settings, mode)
    unseen_facts = _unseen(facts, [fact.question for fact in facts], seen)
    return ComparisonProtocol(
        prompts=prompts,
        own_test_prompts=sum(prompt_key(prompt) in row_keys for prompt in prompts[0].test),
        facts=fact_set(unseen_facts),
        exercises=exercise_set(),
        budget=BUDGET,
        contrast=contrast,
        toward=toward or classes.steered,
        ask=requests_for(settings, known, labels, classes.descriptions),
        judge_labels=judge_labels,
        strengths=strengths or None,
        shares=shares or None,
        mode=mode,
        max_new_tokens=settings.answer_tokens,
        embedding_model=settings.embedder,
        answer_only=settings.answer_only,
        system=settings.system,
        prompt_template=settings.prompt_template,
        thinking=settings.thinking,
    )


def _judge_labels(settings: ComparisonSettings, classes: Classes) -> dict[str, str]:
    """Return --judge-labels by class, and check that each pretrained judge can score the classes with them."""
    judge_labels = dict(parse_class_values("--judge-labels", settings.judge_labels, classes.known, classes.labels))
    pretrained = set(_classifiers(settings))
    if VADER in settings.judges:
        pretrained.add(VADER)
    for name in pretrained:
        label_weights(name, classes.labels, judge_labels)
    return judge_labels


def _contrast_texts(settings: ComparisonSettings, classes: Classes) -> dict[str, str]:
    """Return each class's text for the `contrast` baseline, or no texts unless every class has words."""
    from_flag = dict(parse_class_values("--contrast", settings.contrast, classes.known, classes.labels))
    texts = {label: label for label in classes.labels} | from_flag
    if len(set(texts.values())) < 2:
        raise InputError("--contrast gives every class the same text. Give each its own, such as positive=love.")
    all_have_words = all(label in from_flag or is_meaningful_name(label) for label in classes.labels)
    return texts if all_have_words else {}


def _strengths_and_shares(settings: ComparisonSettings, mode: str) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Split --strengths into plain strengths and shares of the residual, which are given as strings such as "20%"."""
    values = settings.strengths or ()
    if mode != ADD:
        if any(isinstance(value, str) or value < 0 for value in values):
            raise InputError(f"With --mode {mode}, a strength is the share that is taken out. Give some such as 0.5,1.")
        values = values or SHARES_REMOVED
    strengths = tuple(value for value in values if not isinstance(value, str))
    shares = tuple(float(value[:-1]) / 100 for value in values if isinstance(value, str))
    return strengths, shares


def requests_for(
    settings: AnswerSettings, known: dict[str, str], labels: Sequence[str], descriptions: Mapping[str, str] | None
) -> dict[str, str]:
    """Return the request that asks for each class's style. It is empty for a class that no words describe."""
    descriptions = descriptions or {}
    requests = {label: descriptions.get(label) or default_request(label) for label in labels}
    return requests | dict(parse_class_values("--ask", settings.ask, known, labels))


def parse_class_values(
    flag: str, assignments: Sequence[str], known: dict[str, str], compared: Sequence[str]
) -> list[tuple[str, str]]:
    """Parse each CLASS=VALUE into a label and a value. Classes that are `known` but not `compared` are left out."""
    parsed = [_parse_assignment(flag, text.strip(), known) for text in assignments]
    return [(label, value) for label, value in parsed if label in compared]


def _parse_assignment(flag: str, text: str, known: dict[str, str]) -> tuple[str, str]:
    """Split CLASS=VALUE after the longest known class, since both sides may contain an equals sign."""
    for position in reversed(range(len(text) - 1)):  # the value must not be empty
        if text[position] == "=":
            name = folded(text[:position])
            if name in known:
                return known[name], text[position + 1 :].strip()
    raise no_class(flag, text, known)


def _labels(run: Run, settings: ComparisonSettings) -> list[str]:
    known = known_classes(run)
    labels = list(known.values())
    if len(labels) < 2:
        raise InputError(f"{run.path} has fewer than two classes. Extend it with a larger --limit.")
    if isinstance(settings, CompareSettings) and settings.classes:
        names = [name for name in settings.classes.split(",") if name.strip()]
        labels = named_classes("--classes", names, known)
        if len(labels) < 2:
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
    """Return the items whose texts refining has not read, so that no vector is tested on its training data."""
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
