"""A comparison's judges: the texts that they learn each style from, and how often they are right."""

from collections.abc import Mapping, Sequence
from statistics import fmean

import torch

from jobs.compare.comparison import ComparisonProtocol, JudgeAccuracy
from jobs.compare.held_out import JudgeRows
from jobs.run.model import load_model
from jobs.settings import ComparisonSettings
from steering.evaluation.answering import Answerer, question_as_deployed
from steering.evaluation.chat_judge import CHAT, ChatJudge
from steering.evaluation.encoders import Encoder
from steering.evaluation.judges import FITTED, Examples, Judge, accuracy, fitted_judges, pretrained_judge
from steering.evaluation.prompt_sets import SWEEP_PROMPTS, bundled_set

FOLDS = 5
ENOUGH_TO_MEASURE = 200  # texts, after which no more folds are fitted
READ_BY_A_CLASSIFIER = 500  # texts, to measure its accuracy
ASKED_OF_A_CHAT_MODEL = 96  # questions, to measure its accuracy


def answers_as_examples(
    answerer: Answerer, protocol: ComparisonProtocol, requests: Mapping[str, str]
) -> dict[str, list[str]]:
    """Return the model's whole answers under each class's request. They stand in for rows, and use no test prompt."""
    if not requests:
        return {}
    tested = protocol.prompts[0].test
    prompts = [*protocol.prompts[0].sweep]
    prompts += [prompt for prompt in bundled_set().sweep if prompt not in prompts + tested]
    prompts = [prompt for prompt in prompts if answerer.can_answer(prompt, requests.values())][:SWEEP_PROMPTS]

    no_vector = torch.zeros(len(answerer.layers), answerer.lm.width)
    questions = []
    for request in requests.values():
        questions += [question_as_deployed(prompt, no_vector, request) for prompt in prompts]
    replies = iter(answerer.replies(questions))
    examples = {}
    for label in requests:
        examples[label] = [next(replies).text.strip() or "." for _ in prompts]  # an empty text has no features
    return examples


def load_judges(
    rows: JudgeRows, protocol: ComparisonProtocol, settings: ComparisonSettings, embed: Encoder, answerer: Answerer
) -> tuple[list[Judge | ChatJudge], list[JudgeAccuracy]]:
    names = list(dict.fromkeys(settings.judges))
    examples = _interleaved(rows.texts)
    fitted_names = [name for name in names if name in FITTED]
    fitted = fitted_judges(fitted_names, embed, examples)
    cross_validated, measured_on = _cross_validated(fitted_names, embed, rows.texts)

    judges: list[Judge | ChatJudge] = []
    accuracies = []
    for name in names:
        if name in fitted:
            judges.append(fitted[name])
            accuracies.append(JudgeAccuracy(name, cross_validated[name], measured_on, len(examples), rows.from_the_run))
            continue
        judge: Judge | ChatJudge
        if name.startswith(CHAT):
            judge = _chat_judge(name, rows.texts, protocol, settings, answerer)
            classes = len(judge.labels)
            tested = examples[: max(ASKED_OF_A_CHAT_MODEL // classes, classes)]
        else:
            judge = pretrained_judge(name, protocol.labels, protocol.judge_labels, answerer.lm.device)
            tested = examples[:READ_BY_A_CLASSIFIER]
        judges.append(judge)
        measured = accuracy(judge.log_odds, judge.labels, tested)
        accuracies.append(JudgeAccuracy(name, measured, held_out=len(tested), fitted_on=0, from_the_run=0))
    return judges, accuracies


def _interleaved(texts: Mapping[str, Sequence[str]]) -> list[tuple[str, str]]:
    """Return each text with its label. The classes take turns, so that a prefix of the list has all of them."""
    placed = []
    for label, members in texts.items():
        placed += [(place, text, label) for place, text in enumerate(members)]
    return [(text, label) for _, text, label in sorted(placed)]


def _cross_validated(
    names: Sequence[str], embed: Encoder, texts: Mapping[str, Sequence[str]]
) -> tuple[dict[str, float | None], int]:
    """Return each judge's accuracy on texts that it was not fitted on, and the number of those texts."""
    fold_accuracies: dict[str, list[float]] = {name: [] for name in names}
    count = 0
    for fold in range(FOLDS):
        fitting, tested = _split(texts, fold)
        if not tested or count >= ENOUGH_TO_MEASURE:
            break
        count += len(tested)
        for name, judge in fitted_judges(names, embed, fitting).items():
            fold_accuracies[name].append(accuracy(judge.log_odds, judge.labels, tested) or 0.0)
    means = {name: fmean(by_fold) if by_fold else None for name, by_fold in fold_accuracies.items()}
    return means, count


def _split(texts: Mapping[str, Sequence[str]], fold: int) -> tuple[Examples, Examples]:
    """Return the examples to fit on, and those of this fold. A class's only text is never tested."""
    fitting = []
    tested = []
    for label, members in texts.items():
        for place, text in enumerate(members):
            if place % FOLDS == fold and len(members) > 1:
                tested.append((text, label))
            else:
                fitting.append((text, label))
    return fitting, tested


def _chat_judge(
    name: str,
    texts: Mapping[str, Sequence[str]],
    protocol: ComparisonProtocol,
    settings: ComparisonSettings,
    answerer: Answerer,
) -> ChatJudge:
    """Return a chat model as a judge. A class that has no request is described to it by examples."""
    lm = answerer.lm
    model_name = name.removeprefix(CHAT)
    if model_name != lm.name:
        dtype = "float32" if lm.model.dtype == torch.float32 else "bfloat16"
        lm = load_model(settings, model_name, None, dtype)

    requests = dict(protocol.ask)
    for label, request in protocol.ask.items():
        if not request:
            excerpts = [text[:100] for text in texts[label][:3]]
            requests[label] = "Write in the style of these: " + " / ".join(excerpts)
    return ChatJudge(name, lm, requests, answerer.store)
