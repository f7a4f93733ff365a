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
from jobs.study.results import FoundRun, Runs, as_frame
from jobs.wording import counted, listed
from steering.evaluation.baselines import PROMPTED
from steering.evaluation.geometry import cosine
from steering.evaluation.intervals import lead_over_seeds, over_seeds

PRIVATE_SETTINGS = ("ask", "describe", "system", "contrast", "refine_ask", "refine_prompts")
# This column tells runs apart whose files have the same names but different contents, such as new weights.
INPUTS = "inputs"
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
    """The runs of one setting, which differ only in their seed."""

    values: dict[str, Any]  # of the settings that vary in the study, except the seed
    judging: int | None  # the same for settings whose scores can be compared, from 1; None without a comparison
    runs: dict[str, FoundRun]
    outcomes: list[Outcomes]  # for each run

    @property
    def name(self) -> str:
        return ", ".join(f"{name} {shown(value)}" for name, value in self.values.items())

    @property
    def labels(self) -> list[str]:
        labels = []
        for outcomes in self.outcomes:
            labels += [label for _, label in outcomes]
        return list(dict.fromkeys(labels))

    def good(self, method: str, labels: Sequence[str]) -> np.ndarray:
        """Return the share of good answers over these classes, [seed, prompt]. A seed that lacks one is left out."""
        by_seed = []
        for outcomes in self.outcomes:
            if all((method, label) in outcomes for label in labels):
                by_class = [outcomes[method, label] for label in labels]
                by_seed.append(np.mean(by_class, axis=0))
        return np.array(by_seed)


class MethodSummary(NamedTuple):
    """The results of one method in one setting, averaged over all classes."""

    setting: StudyCondition
    method: str
    good: np.ndarray

    def __str__(self) -> str:
        if self.setting.values:
            return f"the {self.method} vector with {self.setting.name}"
        return f"the {self.method} vector"


def shown(value: Any) -> str:
    if value is None:
        return "none"
    return f"{value:g}" if isinstance(value, float) else str(value)


def settings_of(runs: Runs) -> tuple[list[StudyCondition], dict[str, str]]:
    """Return the finished runs grouped by setting, and the reason why each other run is left out, by its name."""
    settings, left_out = _grouped_by_setting(runs)
    _shorten_paths(settings)
    _number_private_texts(settings)
    settings.sort(key=lambda setting: [order(value) for value in setting.values.values()])
    return settings, left_out


def _grouped_by_setting(runs: Runs) -> tuple[list[StudyCondition], dict[str, str]]:
    settings: dict[tuple[object, ...], StudyCondition] = {}
    left_out: dict[str, str] = {}
    judging_numbers: dict[str, int] = {}
    input_digests: dict[tuple[object, ...], list[str]] = defaultdict(list)  # by the settings that can be named
    for name, run in runs.by_name.items():
        if not run.is_finished:
            left_out[name] = run.fault or "unfinished"
            continue
        if run.judging and not run.outcomes:
            left_out[name] = "its answers are missing. `stylevec compare` stores them again"
            continue

        judging = None
        if run.judging:
            judging = judging_numbers.setdefault(run.judging, len(judging_numbers) + 1)
        values = {key: value for key, value in runs.varied(run).items() if key != "seed"}
        named_settings = (judging, *values.values())
        digests = input_digests[named_settings]
        if run.inputs not in digests:
            digests.append(run.inputs)
        values[INPUTS] = digests.index(run.inputs) + 1

        setting = settings.setdefault((*named_settings, run.inputs), StudyCondition(values, judging, {}, []))
        seed = run.settings["seed"]
        duplicates = [other_name for other_name, other in setting.runs.items() if other.settings["seed"] == seed]
        if duplicates:
            left_out[name] = f"has the setting and the seed of {duplicates[0]}"
        else:
            setting.runs[name] = run
            setting.outcomes.append(run.outcomes)

    if all(len(digests) == 1 for digests in input_digests.values()):
        for setting in settings.values():
            del setting.values[INPUTS]
    return list(settings.values()), left_out


def _shorten_paths(settings: Sequence[StudyCondition]) -> None:
    """Cut each path to the fewest parts that tell it from the others, since a study is meant to be shared."""
    if not settings:
        return
    for key in settings[0].values:
        flag = key.replace("-", "_")
        paths = {setting.values[key] for setting in settings if isinstance(setting.values[key], str)}
        if flag not in PATH_FLAGS or not paths:
            continue
        parts = 1
        most_parts = max(path.count("/") for path in paths)
        while parts < most_parts and len({_shortened(flag, path, parts) for path in paths}) < len(paths):
            parts += 1
        for setting in settings:
            if setting.values[key] in paths:
                setting.values[key] = _shortened(flag, setting.values[key], parts)


def _shortened(flag: str, text: str, parts: int) -> str:
    """A setting may list several paths, with spaces between. A space before any other word is part of a path."""
    words = re.split(r" (?=(?:[^/ ]*[=:])?(?:~|\.\.?)?/)", text)
    return " ".join(word if shared_value(flag, word) == word else shared_path(word, parts) for word in words)


def _number_private_texts(settings: Sequence[StudyCondition]) -> None:
    """Replace each request and system prompt with a number, since a study is meant to be shared."""
    for name in PRIVATE_SETTINGS:
        numbers: dict[str, int] = {}
        for setting in settings:
            text = setting.values.get(name)
            if text:
                number = numbers.setdefault(text, len(numbers) + 1)
                setting.values[name] = f"text {number}"


def order(value: Any) -> tuple[list[float], str]:
    """Return a sort key. Numbers and lists of layers sort by size, and before any text."""
    try:
        return [float(part) for part in str(value).split(",")], ""
    except ValueError:
        return [np.inf], str(value)


def summary_table(settings: Sequence[StudyCondition]) -> pd.DataFrame:
    """Return a table with a row for each setting, method and class."""
    setting_columns = list(settings[0].values) if settings else []
    judgings = {setting.judging for setting in settings} - {None}
    if len(judgings) > 1:
        setting_columns.append("judging")
    rows = []
    for setting in settings:
        rows += [{**setting.values, "judging": setting.judging, **row} for row in _rows(setting)]
    return as_frame(rows, [*setting_columns, "method", "label", *COLUMNS])


def _rows(setting: StudyCondition) -> Iterator[dict[str, Any]]:
    """Yield a row for each method and class, with its figures averaged over the seeds."""
    rows_by_vector: dict[tuple[str, str], list[Mapping[str, Any]]] = defaultdict(list)
    for run in setting.runs.values():
        for run_row in run.rows:
            if run_row.get("file") or run_row.get("good") is not None:
                rows_by_vector[run_row["method"], run_row["label"]].append(run_row)
    styles_by_seed = [read_styles(run.path) for run in setting.runs.values()]

    for (method, label), seed_rows in rows_by_vector.items():
        row = {"method": method, "label": label, "seeds": len(seed_rows)}
        for name in AVERAGED:
            row |= _mean_and_spread(name, _present_values(seed_rows, name))

        good = setting.good(method, [label])
        if good.size:
            _, low, high = over_seeds(good)
            row |= _mean_and_spread("good", good.mean(axis=1).tolist())
            row |= {"test_prompts": good.shape[1], "good_low": low, "good_high": high}

        usable = _present_values(seed_rows, "usable")
        if usable:
            row["usable"] = sum(usable)

        vectors = [styles[method][label] for styles in styles_by_seed if label in styles.get(method, {})]
        pair_cosines = [cosine(*pair) for pair in combinations(vectors, 2)]
        cosines = [value for value in pair_cosines if value is not None]
        if cosines:
            row |= {"seed_cosine": fmean(cosines), "seed_cosine_min": min(cosines)}
        yield row


def _present_values(rows: Sequence[Mapping[str, Any]], column: str) -> list[Any]:
    return [row[column] for row in rows if row.get(column) is not None]


def _mean_and_spread(name: str, values: Sequence[float]) -> dict[str, float | None]:
    mean = fmean(values) if values else None
    spread = stdev(values) if len(values) > 1 else None
    return {name: mean, f"{name}_sd": spread}


def rankings(settings: Sequence[StudyCondition]) -> dict[int, list[MethodSummary]]:
    """Return the vectors that have a score for all classes, best first, for each way of judging."""
    by_judging = defaultdict(list)
    for setting in settings:
        if not setting.judging:
            continue
        for method in VECTORS:
            good = setting.good(method, setting.labels)
            if good.size:
                by_judging[setting.judging].append(MethodSummary(setting, method, good))
    for ranking in by_judging.values():
        ranking.sort(key=lambda entry: -entry.good.mean())
    return dict(sorted(by_judging.items()))


def verdict(ranking: Sequence[MethodSummary]) -> str:
    """Describe the best vector. Its test against the next best alone settles whether it leads all the others."""
    best = ranking[0]
    labels = best.setting.labels
    mean, low, high = over_seeds(best.good)
    sentences = [
        f"The best is {best}: {mean:.2f} good answers [{low:.2f}, {high:.2f}] toward {listed(labels)}, over "
        f"{counted(len(best.good), 'seed')} and {counted(best.good.shape[1], 'prompt')}."
    ]

    rival = _next_best(ranking)
    if rival:
        gain, low, high = lead_over_seeds(best.good, rival.good)
        outcome = "more than noise" if low > 0 else "within noise"
        sentences.append(f"Its lead over the next best, {rival}, is {outcome}: {gain:+.2f} [{low:+.2f}, {high:+.2f}].")

    prompted = best.setting.good(PROMPTED, labels)
    if prompted.size:
        gain, low, high = lead_over_seeds(best.good, prompted)
        sentences.append(f"Against asking in the prompt, it has {gain:+.2f} [{low:+.2f}, {high:+.2f}].")

    best_rows = []
    for run in best.setting.runs.values():
        best_rows += [row for row in run.rows if row["method"] == best.method]
    if any(row.get("usable") is False for row in best_rows):
        sentences.append("For some seed or class, its own comparison does not recommend it.")
    if len(best.good) == 1 or (rival and len(rival.good) == 1):
        sentences.append("With one seed, only the noise of the prompts is counted.")
    return " ".join(sentences)


def _next_best(ranking: Sequence[MethodSummary]) -> MethodSummary | None:
    """Return the best vector of another setting, or else the best one whose results differ from the winner's."""
    best = ranking[0]
    for entry in ranking:
        if entry.setting is not best.setting:
            return entry
    for entry in ranking:
        if not np.array_equal(entry.good, best.good):
            return entry
    return None
