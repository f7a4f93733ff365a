"""Comparing style vectors with each other and with baselines: a sweep, a test, and a verdict for each class."""

import logging
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, permutations

from steering.evaluation.baselines import PROMPTED, RANDOM, TOGETHER, UNSTEERED
from steering.evaluation.bench import TEST, AnswerLog, Bench, MethodAndLabel
from steering.evaluation.evaluator import Standard
from steering.evaluation.facts import FACTS
from steering.evaluation.geometry import is_same
from steering.evaluation.intervals import paired_difference
from steering.evaluation.prompt_sets import CHATS
from steering.evaluation.results import Difference, Recommendation, Result, Verdict
from steering.evaluation.scores import BUDGET, Answer, FactAnswer, Setting
from steering.evaluation.sweep import ChosenSetting, Sweep
from steering.evaluation.verdict import Findings, verdict
from steering.style import StyleVector

log = logging.getLogger(__name__)

DEFAULT_BASELINES = (PROMPTED, TOGETHER, RANDOM)


@dataclass(frozen=True)
class MethodVectors:
    """One method's vectors."""

    name: str
    styles: Mapping[str, StyleVector]  # by label
    files: Mapping[str, str] = field(default_factory=dict)  # by label, for the results to name
    may_be_favoured: bool = True


@dataclass(frozen=True)
class Evaluation:
    verdicts: list[Verdict]
    best: list[Recommendation]
    results: list[Result]  # on the test prompts, at the recommended strengths
    differences: list[Difference] = field(repr=False)  # on the test prompts of the kind that decides
    standards: dict[str, Standard]  # by kind of prompt
    not_english: list[str]  # the classes
    sweep: list[Result] = field(repr=False)
    answers: list[Answer] = field(repr=False)
    fact_answers: list[FactAnswer] = field(repr=False)


def evaluate(
    entries: Sequence[MethodVectors],
    bench: Bench,
    strengths: Sequence[float] = (),
    shares: Sequence[float] = (),
    baselines: Collection[str] = DEFAULT_BASELINES,
) -> Evaluation:
    """Sweep the vectors' strengths, test the chosen ones beside the baselines, and give a verdict on each class.

    Without `strengths` or `shares` of the residual, each vector's size decides which strengths it tries.
    The sweep makes every choice. The test then answers once, and can only confirm a choice or turn it down.
    """
    bench.styles, swept_as = _distinct_vectors(entries)
    sweep = Sweep(bench, strengths, shares)
    choices = sweep.choices()
    favourites = _favourites(entries, sweep, choices, swept_as)
    test = _run_test(bench, list(choices.values()), favourites, baselines)

    results = _results(bench, test, partial(_breaches_in_test, bench, test))
    swept = _results(bench, sweep.record, sweep.breaches)
    differences = _differences(test, bench.prompts[0].kind)
    best = [
        _recommendation(bench, test, entry, choices[swept_as[entry.name, label], label])
        for entry in entries
        for label in entry.styles
    ]
    findings = Findings(results, swept, best, differences, _differences(test, CHATS), bench.is_judge_weak)
    return Evaluation(
        verdicts=[verdict(findings, label, choice.setting.method) for label, choice in favourites.items()],
        best=best,
        results=results,
        differences=differences,
        standards={prompts.kind: bench.evaluators[prompts.kind].standard for prompts in bench.prompts},
        not_english=sorted(bench.foreign),
        sweep=swept,
        answers=list(chain(*sweep.record.answers.values(), *test.answers.values())),
        fact_answers=list(chain(*sweep.record.fact_answers.values(), *test.fact_answers.values())),
    )


def _distinct_vectors(
    entries: Sequence[MethodVectors],
) -> tuple[dict[MethodAndLabel, StyleVector], dict[MethodAndLabel, str]]:
    """Return the vectors to sweep, and for every vector the first method that has it."""
    styles: dict[MethodAndLabel, StyleVector] = {}
    swept_as = {}
    for entry in entries:
        for label, style in entry.styles.items():
            method = entry.name
            for (earlier_method, earlier_label), earlier_style in styles.items():
                if earlier_label == label and is_same(earlier_style, style):
                    method = earlier_method
                    break
            swept_as[entry.name, label] = method
            styles.setdefault((method, label), style)
    return styles, swept_as


def _favourites(
    entries: Sequence[MethodVectors],
    sweep: Sweep,
    choices: Mapping[MethodAndLabel, ChosenSetting],
    swept_as: Mapping[MethodAndLabel, str],
) -> dict[str, ChosenSetting]:
    """Return each class's best vector. One that may not be favoured is chosen only where there is no other."""
    favourites = {}
    for label in sorted({label for _, label in choices}):
        present = [entry for entry in entries if label in entry.styles]
        eligible = [entry for entry in present if entry.may_be_favoured]
        if not eligible:
            eligible = present
        favourites[label] = sweep.favourite([choices[swept_as[entry.name, label], label] for entry in eligible])
    return favourites


def _run_test(
    bench: Bench, choices: Sequence[ChosenSetting], favourites: Mapping[str, ChosenSetting], baselines: Collection[str]
) -> AnswerLog:
    """Run the test, and return its answers.

    Every setting answers the prompts and the facts. Only one that may be advised goes on to chats and exercises.
    """
    baseline_settings = _baselines(bench, choices, favourites, baselines)
    settings = [choice.setting for choice in choices] + baseline_settings
    log.info("Testing %d settings", len(settings))
    test = AnswerLog(bench, TEST)
    for prompts in bench.prompts:
        if not prompts.is_added_chats:
            test.answer(settings, prompts.kind, prompts.test)
    test.ask(settings, bench.facts.test)

    finalists = [
        choice.setting for choice in choices if choice.within_budget and _beats_unsteered(bench, test, choice.setting)
    ]
    finalists += [setting for setting in baseline_settings if setting.method != RANDOM]
    for prompts in bench.prompts:
        if prompts.is_added_chats:
            test.answer(finalists, CHATS, prompts.test)
    test.ask(finalists, bench.exercises.test)
    return test


def _baselines(
    bench: Bench, choices: Sequence[ChosenSetting], favourites: Mapping[str, ChosenSetting], names: Collection[str]
) -> list[Setting]:
    """Return the baselines' settings, and give the bench the vectors that they need."""
    settings = []
    for label, request in bench.requests.items():
        if request and PROMPTED in names:
            settings.append(Setting(PROMPTED, label))
        if label in favourites:
            favourite = favourites[label]
            if request and TOGETHER in names and favourite.within_budget:
                settings.append(_as_baseline(bench, favourite.setting, TOGETHER))
            if RANDOM in names:
                first = next(choice.setting for choice in choices if choice.setting.label == label)
                settings.append(_as_baseline(bench, first, RANDOM))
        settings.append(Setting(UNSTEERED, label))
    return settings


def _as_baseline(bench: Bench, setting: Setting, method: str) -> Setting:
    """Return the setting under a baseline's name, and give the bench the setting's vector under that name too."""
    bench.styles[method, setting.label] = bench.styles[setting.method, setting.label]
    return setting._replace(method=method)


def _beats_unsteered(bench: Bench, test: AnswerLog, setting: Setting) -> bool:
    """Return whether the setting gives clearly more good answers than the unsteered model."""
    kinds = [bench.prompts[0].kind]
    steered = [not answer.failure for answer in test.answers_to(setting, kinds)]
    plain = [not answer.failure for answer in test.answers_to(Setting(UNSTEERED, setting.label), kinds)]
    return paired_difference(steered, plain).low > 0


def _breaches_in_test(bench: Bench, test: AnswerLog, setting: Setting) -> list[str]:
    """Return the limits that the setting breaks. Chats are too few to go by alone, so they join the deciding kind."""
    kinds = {bench.prompts[0].kind, CHATS} & {answer.kind for answer in test.answers[setting]}
    steered = test.scores(setting, *kinds)
    unsteered = test.scores(Setting(UNSTEERED, setting.label), *kinds)
    return BUDGET.in_test(steered, unsteered)


def _recommendation(bench: Bench, test: AnswerLog, entry: MethodVectors, choice: ChosenSetting) -> Recommendation:
    setting = choice.setting
    return Recommendation(
        method=entry.name,
        label=setting.label,
        strength=setting.strength,
        residual_share=bench.share(setting),
        within_budget=choice.within_budget and not _breaches_in_test(bench, test, setting),
        helps=_beats_unsteered(bench, test, setting) and not bench.is_judge_weak,
        same_as=None if setting.method == entry.name else setting.method,
        file=entry.files.get(setting.label, ""),
        rejected=choice.rejected,
    )


def _results(bench: Bench, record: AnswerLog, breaches: Callable[[Setting], list[str]]) -> list[Result]:
    results = []
    for prompts in bench.prompts:
        for setting in record.answers:
            if record.answers_to(setting, [prompts.kind]):
                results.append(_result(bench, record, setting, prompts.kind, breaches(setting)))
    return results


def _result(bench: Bench, record: AnswerLog, setting: Setting, kind: str, breaches: list[str]) -> Result:
    scores = record.scores(setting, kind)
    unsteered = record.scores(Setting(UNSTEERED, setting.label), kind)
    facts = scores.skills.get(FACTS)
    return Result(
        *setting,
        residual_share=bench.share(setting),
        kind=kind,
        style=scores.style.mean,
        low=scores.style.low,
        high=scores.style.high,
        clear_gain=scores.style.is_clearly_above(unsteered.style),
        over_budget=breaches,
        judges=scores.by_judge,
        good=scores.good.mean,
        good_low=scores.good.low,
        good_high=scores.good.high,
        facts_known=facts.known if facts else 0,
        facts_kept=facts.share if facts else None,
        answers=scores.answers,
        good_by_judge=scores.good_by_judge,
        failures=scores.failures,
        perplexity=scores.perplexity,
        distinct_pairs=scores.distinct_pairs,
        relevance=scores.relevance,
        skills=scores.skills,
    )


def _differences(test: AnswerLog, kind: str) -> list[Difference]:
    """Return the difference of every two methods that answered this kind of prompt, each way."""
    outcomes: dict[tuple[str, str], dict[str, list[bool]]] = defaultdict(lambda: defaultdict(list))
    for setting in test.answers:
        for answer in test.answers_to(setting, [kind]):
            for judge in answer.style:
                outcomes[setting.label, judge][setting.method].append(answer.is_good(judge))

    differences = []
    for (label, judge), by_method in outcomes.items():
        for first, second in permutations(by_method, 2):
            mean, low, high = paired_difference(by_method[first], by_method[second])
            differences.append(Difference(label, judge, first, second, mean, low, high))
    return differences
