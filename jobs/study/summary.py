"""A study's runs, grouped into settings that differ only in their seed, and which setting is best."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations
from statistics import fmean, stdev
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jobs.compare.comparison import Outcomes
from jobs.run.styles import read_styles
from jobs.settings.groups import VECTORS
from jobs.sharing import PATH_FLAGS, shared_path, shared_value
from jobs.study.results import Found, Runs
from jobs.wording import counted, listed
from steering.evaluation.baselines import PROMPTED
from steering.evaluation.geometry import cosine
from steering.evaluation.intervals import lead_over_seeds, over_seeds

PRIVATE_SETTINGS = ("ask", "describe", "system", "contrast", "refine_ask", "refine_prompts")
INPUTS = "inputs"  # numbers the runs whose files have the same names and other contents, such as new weights
AVERAGED = ("facts_kept", "strength", "residual_share", "sentences")
COLUMNS = (
    "seeds",
    "test_prompts",
    "good",
    "good_sd",
    "good_low",
    "good_high",
    "usable",
    *(f"{name}{suffix}" for name in AVERAGED for suffix in ("", "_sd")),
    "seed_cosine",
    "seed_cosine_min",
)


@dataclass
class StudyCondition:
    values: dict[str, Any]  # of the settings that vary in the study, but for the seed
    judging: int | None  # the same for settings whose scores can be compared, from 1; None without a comparison
    runs: dict[str, Found]
    outcomes: list[Outcomes]  # for each run

    @property
    def name(self) -> str:
        return ", ".join(f"{name} {shown(value)}" for name, value in self.values.items())

    @property
    def labels(self) -> list[str]:
        return list(dict.fromkeys(label for own in self.outcomes for _, label in own))

    def good(self, method: str, labels: Sequence[str]) -> np.ndarray:
        """[seed, prompt], as the mean over these classes. A seed that lacks one of them is left out."""
        whole = [own for own in self.outcomes if all((method, label) in own for label in labels)]
        return np.array([np.mean([own[method, label] for label in labels], axis=0) for own in whole])


class MethodSummary(NamedTuple):
    """A method in a setting, over all classes."""

    setting: StudyCondition
    method: str
    good: np.ndarray

    def __str__(self) -> str:
        return f"the {self.method} vector" + f" with {self.setting.name}" * bool(self.setting.values)


def shown(value: Any) -> str:
    return "none" if value is None else f"{value:g}" if isinstance(value, float) else str(value)


def settings_of(runs: Runs) -> tuple[list[StudyCondition], dict[str, str]]:
    """The finished runs by setting, and by name why each other run is left out."""
    settings: dict[tuple[object, ...], StudyCondition] = {}
    left_out: dict[str, str] = {}
    judgings: dict[str, int] = {}
    inputs: dict[tuple[object, ...], list[str]] = defaultdict(list)  # by the settings that can be named
    for name, found in runs.found.items():
        if not found.is_finished:
            left_out[name] = found.fault or "unfinished"
            continue
        if found.judging and not found.outcomes:
            left_out[name] = "its answers are missing. `stylevec compare` stores them again"
            continue
        judging = judgings.setdefault(found.judging, len(judgings) + 1) if found.judging else None
        values = {key: value for key, value in runs.varied(found).items() if key != "seed"}
        named = (judging, *values.values())
        if found.inputs not in inputs[named]:
            inputs[named].append(found.inputs)
        values[INPUTS] = inputs[named].index(found.inputs) + 1

        setting = settings.setdefault((*named, found.inputs), StudyCondition(values, judging, {}, []))
        if twins := [other for other, own in setting.runs.items() if own.settings["seed"] == found.settings["seed"]]:
            left_out[name] = f"has the setting and the seed of {twins[0]}"
        else:
            setting.runs[name] = found
            setting.outcomes.append(found.outcomes)
    if all(len(digests) == 1 for digests in inputs.values()):
        for setting in settings.values():
            del setting.values[INPUTS]
    _shorten_paths(list(settings.values()))
    _number_private_texts(list(settings.values()))
    return sorted(settings.values(), key=lambda own: [order(value) for value in own.values.values()]), left_out


def _shorten_paths(settings: Sequence[StudyCondition]) -> None:
    """A study is meant to be shared, so a path keeps only as many names as tell it from the others."""
    for key in settings[0].values if settings else ():
        name = key.replace("-", "_")
        texts = {value for setting in settings if isinstance(value := setting.values[key], str)}
        if name not in PATH_FLAGS or not texts:
            continue
        names = 1
        most = max(text.count("/") for text in texts)
        while names < most and len({_shortened(name, text, names) for text in texts}) < len(texts):
            names += 1
        for setting in settings:
            if setting.values[key] in texts:
                setting.values[key] = _shortened(name, setting.values[key], names)


def _shortened(flag: str, text: str, names: int) -> str:
    """A setting may list several paths, with spaces between. A space before any other word is part of a path."""
    words = re.split(r" (?=(?:[^/ ]*[=:])?(?:~|\.\.?)?/)", text)
    return " ".join(word if shared_value(flag, word) == word else shared_path(word, names) for word in words)


def _number_private_texts(settings: Sequence[StudyCondition]) -> None:
    """A study is meant to be shared, so it tells requests and system prompts apart by number alone."""
    for name in PRIVATE_SETTINGS:
        numbers: dict[str, int] = {}
        for setting in settings:
            if text := setting.values.get(name):
                number = numbers.setdefault(text, len(numbers) + 1)
                setting.values[name] = f"text {number}"


def order(value: Any) -> tuple[list[float], str]:
    """Numbers and lists of layers go by size, and before any text."""
    try:
        return [float(own) for own in str(value).split(",")], ""
    except ValueError:
        return [np.inf], str(value)


def summary_table(settings: Sequence[StudyCondition]) -> pd.DataFrame:
    """A row for each setting, method and class."""
    names = [*settings[0].values] if settings else []
    names += ["judging"] * (len({own.judging for own in settings} - {None}) > 1)
    rows = [{**own.values, "judging": own.judging, **row} for own in settings for row in _rows(own)]
    columns = [*names, "method", "label", *COLUMNS]
    return pd.DataFrame({column: pd.array([row.get(column) for row in rows]) for column in columns})


def _rows(setting: StudyCondition) -> Iterator[dict[str, Any]]:
    by_seed: dict[tuple[str, str], list[Mapping[str, Any]]] = defaultdict(list)
    for row in (
        row for found in setting.runs.values() for row in found.rows if row.get("file") or row.get("good") is not None
    ):
        by_seed[row["method"], row["label"]].append(row)
    styles = [read_styles(found.path) for found in setting.runs.values()]
    for (method, label), seeds in by_seed.items():
        row = {"method": method, "label": label, "seeds": len(seeds)}
        for name in AVERAGED:
            row |= _mean_and_spread(name, [own[name] for own in seeds if own.get(name) is not None])
        if (good := setting.good(method, [label])).size:
            _, low, high = over_seeds(good)
            row |= _mean_and_spread("good", good.mean(axis=1).tolist())
            row |= {"test_prompts": good.shape[1], "good_low": low, "good_high": high}
        if usable := [own["usable"] for own in seeds if own.get("usable") is not None]:
            row["usable"] = sum(usable)
        vectors = [own[method][label] for own in styles if label in own.get(method, {})]
        if cosines := [own for pair in combinations(vectors, 2) if (own := cosine(*pair)) is not None]:
            row |= {"seed_cosine": fmean(cosines), "seed_cosine_min": min(cosines)}
        yield row


def _mean_and_spread(name: str, values: Sequence[float]) -> dict[str, float | None]:
    return {name: fmean(values) if values else None, f"{name}_sd": stdev(values) if len(values) > 1 else None}


def rankings(settings: Sequence[StudyCondition]) -> dict[int, list[MethodSummary]]:
    """By way of judging, every vector that has a score for all classes, best first."""
    found = defaultdict(list)
    for own in settings:
        for method in VECTORS:
            if own.judging and (good := own.good(method, own.labels)).size:
                found[own.judging].append(MethodSummary(own, method, good))
    return {judging: sorted(entries, key=lambda own: -own.good.mean()) for judging, entries in sorted(found.items())}


def verdict(ranking: Sequence[MethodSummary]) -> str:
    """Whether the best of many leads them all is settled by its test against the next best alone."""
    best, labels = ranking[0], ranking[0].setting.labels
    mean, low, high = over_seeds(best.good)
    sentences = [
        f"The best is {best}: {mean:.2f} good answers [{low:.2f}, {high:.2f}] toward {listed(labels)}, over "
        f"{counted(len(best.good), 'seed')} and {counted(best.good.shape[1], 'prompt')}."
    ]
    rivals = [own for own in ranking if own.setting is not best.setting][:1]
    rivals = rivals or [own for own in ranking if not np.array_equal(own.good, best.good)][:1]
    for rival in rivals:
        gain, low, high = lead_over_seeds(best.good, rival.good)
        outcome = "more than noise" if low > 0 else "within noise"
        sentences.append(f"Its lead over the next best, {rival}, is {outcome}: {gain:+.2f} [{low:+.2f}, {high:+.2f}].")
    if (asked := best.setting.good(PROMPTED, labels)).size:
        sentences.append(
            "Against asking in the prompt, it has {:+.2f} [{:+.2f}, {:+.2f}].".format(
                *lead_over_seeds(best.good, asked)
            )
        )
    rows = (row for found in best.setting.runs.values() for row in found.rows if row["method"] == best.method)
    if any(row.get("usable") is False for row in rows):
        sentences.append("For some seed or class, its own comparison does not recommend it.")
    if any(len(own.good) == 1 for own in (best, *rivals)):
        sentences.append("With one seed, only the noise of the prompts is counted.")
    return " ".join(sentences)
