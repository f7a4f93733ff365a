"""The verdict on each class: what to use, in one sentence, and what should give pause."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from steering.evaluation.baselines import PROMPTED, RANDOM, TOGETHER, UNSTEERED
from steering.evaluation.curve import TIE
from steering.evaluation.evaluator import REFUSAL
from steering.evaluation.results import LEVEL, Difference, Recommendation, Result, Verdict
from steering.evaluation.scores import BROKEN

MORE_REFUSALS = 0.2  # than the unsteered model's share

Leads = Mapping[tuple[str, str], Difference]  # by the first method and the second


@dataclass(frozen=True)
class Findings:
    """What was measured, for all classes."""

    results: Sequence[Result]  # those of the kind of prompt that decides come first
    sweep: Sequence[Result]
    best: Sequence[Recommendation]
    differences: Sequence[Difference]
    differences_in_chats: Sequence[Difference]
    is_judge_weak: bool = False


def verdict(findings: Findings, label: str, favoured: str) -> Verdict:
    """`favoured` is the vector that the sweep chose. No other is advised, whatever its luck on the test."""
    kind = findings.results[0].kind
    rows = {row.method: row for row in findings.results if (row.label, row.kind) == (label, kind)}
    vectors = {row.method: row for row in findings.best if row.label == label and not row.same_as}
    vector = vectors[favoured]

    rivals = [name for name, row in vectors.items() if row.within_budget]
    rivals.sort(key=lambda name: name != favoured)
    if PROMPTED in rows:
        rivals.append(PROMPTED)
    judges = rows[UNSTEERED].good_by_judge
    first, *others = (_Ranking(judge, rivals, _leads(findings.differences, label, judge)) for judge in judges)
    dissenters = [ranking for ranking in others if rivals and not ranking.agrees_with(first)]

    if findings.is_judge_weak:
        advice, text = UNSTEERED, "Nothing can be recommended, since the judge cannot tell this style from the others."
    else:
        advice = _advice(vector, rows, first.between, _leads(findings.differences_in_chats, label, first.judge))
        text = _sentence(advice, vector, rows)

    cautions = [f"The {ranking.judge} judge disagrees: {ranking.dissent()}" for ranking in dissenters]
    cautions += _refusals([row for row in findings.sweep if row.label == label])
    if RANDOM in rows and first.between[RANDOM, UNSTEERED].is_clear_gain:
        cautions.append("A random vector gains too, so the judge may be rewarding mere disturbance.")
    if advice == PROMPTED and rows[PROMPTED].over_budget:
        cautions.append(f"Asking has a cost too: it {harm_in_words(rows[PROMPTED].over_budget)}.")
    passed = [name for name, row in vectors.items() if row.is_usable]
    if passed and not vector.is_usable:
        cautions.append(f"{_listed(passed)} passed the test, but not as the sweep's choice. Try it on more prompts.")

    return Verdict(
        label=label,
        advice=advice,
        text=text,
        cautions=cautions,
        favoured=favoured,
        strength=vector.strength,
        file=vector.file,
        usable=vector.is_usable,
        winner=first.winner if rivals else None,
        ranking=first.finding(rows[UNSTEERED].answers) if rivals else "",
        judges_agree=not dissenters,
    )


def _leads(differences: Sequence[Difference], label: str, judge: str) -> Leads:
    return {(row.first, row.second): row for row in differences if (row.label, row.judge) == (label, judge)}


def _advice(vector: Recommendation, rows: Mapping[str, Result], leads: Leads, leads_in_chats: Leads) -> str:
    """A vector that passed is advised, unless another way is clearly better."""
    if not vector.is_usable:
        return PROMPTED if _beats(leads, PROMPTED, UNSTEERED) else UNSTEERED

    alone = [method for method in (vector.method, PROMPTED) if method in rows]
    if all(_beats(leads, TOGETHER, method) for method in alone) and not rows[TOGETHER].over_budget:
        return TOGETHER
    if _beats(leads, PROMPTED, vector.method) and not _beats(leads_in_chats, vector.method, PROMPTED):
        return PROMPTED
    return vector.method


def _beats(leads: Leads, first: str, second: str) -> bool:
    """A method that was not tested beats none, and is beaten by none."""
    return (first, second) in leads and leads[first, second].is_clear_gain


def _sentence(advice: str, vector: Recommendation, rows: Mapping[str, Result]) -> str:
    good = {method: round(row.good * row.answers) for method, row in rows.items()}
    name = f"the {vector.method} vector"
    score = f"{good[advice]} of {rows[advice].answers} answers are good"
    plain = f"{good[UNSTEERED]} unsteered"

    if advice == TOGETHER:
        use = f"Use {name} at strength {vector.strength:g}, and ask in the prompt too"
        return f"{use}: {score}, against {good[vector.method]} with the vector alone and {plain}."
    if advice == vector.method:
        asked = f" and {good[PROMPTED]} for asking" if PROMPTED in rows else ""
        return f"Use {name} at strength {vector.strength:g}: {score}, against {plain}{asked}."

    if vector.is_usable:
        shortfall = f"gives {good[vector.method]}"
    elif rows[vector.method].over_budget:
        shortfall = harm_in_words(rows[vector.method].over_budget)
    elif not vector.within_budget:
        shortfall = "has no usable strength"
    else:
        shortfall = f"gives {good[vector.method]}, which cannot be told from the {plain}"
    if advice == PROMPTED:
        return f"Ask in the prompt: {score}, while {name} {shortfall}."
    return f"Nothing clearly helps: on {rows[advice].answers} prompts, {name} {shortfall}."


def harm_in_words(breaches: Sequence[str]) -> str:
    harms = ["breaks answers"] if BROKEN in breaches else []
    if skills := [name for name in breaches if name != BROKEN]:
        harms.append(f"loses {_listed(skills)}")
    return " and ".join(harms)


@dataclass(frozen=True)
class _Ranking:
    """The rivals by one judge. Of equals, the earlier leads."""

    judge: str
    rivals: Sequence[str]
    between: Mapping[tuple[str, str], Difference]

    @property
    def leader(self) -> str:
        return max(self.rivals, key=lambda name: self.between[name, UNSTEERED].mean)

    @property
    def gain(self) -> Difference:
        return self.between[self.leader, UNSTEERED]

    @property
    def close(self) -> list[Difference]:
        """The leader's differences from the rivals that it does not clearly beat."""
        leads = (self.between[self.leader, name] for name in self.rivals if name != self.leader)
        return sorted((lead for lead in leads if lead.low <= 0), key=lambda lead: lead.mean)

    @property
    def winner(self) -> str | None:
        return self.leader if self.gain.low > 0 and not self.close else None

    def agrees_with(self, other: "_Ranking") -> bool:
        """On whether anything gains, and if so on what gains most and whether that is clear."""
        if other.gain.low <= 0 or self.gain.low <= 0:
            return max(other.gain.low, self.gain.low) <= 0
        return self.winner == other.winner and self.between[other.leader, UNSTEERED].mean >= self.gain.mean - TIE

    def finding(self, prompts: int) -> str:
        if self.winner:
            return f"The clear winner is {self.winner}, at {_amount(self.gain)} against the unsteered model."
        if self.gain.high < 0:
            return "No clear winner: the unsteered model gives more good answers than any method."
        unclear = self.close if self.gain.low > 0 else [self.gain]
        names = _listed([f"{lead.second} ({_amount(lead)})" for lead in unclear])
        gain = f"{self.leader} is clearly above the unsteered model, but " * (self.gain.low > 0)
        if all(max(-lead.low, lead.high) <= LEVEL for lead in unclear):
            return f"No clear winner: {gain}{self.leader} is level with {names}."
        count = "1 prompt is" if prompts == 1 else f"{prompts} prompts are"
        return f"No clear winner: {gain}{count} too few to tell {self.leader} from {names}."

    def dissent(self) -> str:
        if self.gain.low <= 0:
            return "by it, no method is clearly above the unsteered model."
        if self.winner:
            return f"by it, the clear winner is {self.winner}."
        return f"by it, {self.leader} gives the most good answers, clearly more than unsteered but with no clear win."


def _refusals(swept: Sequence[Result]) -> Iterator[str]:
    """From the whole sweep, since the chosen strength is the one that avoids them."""
    unsteered = next(row for row in swept if row.method == UNSTEERED)
    by_refusals = sorted(swept, key=lambda row: (row.failures[REFUSAL], -abs(row.strength)))
    worst = {row.method: row for row in by_refusals}
    counts = [
        f"{row.failures[REFUSAL]:.0%} for {row.method} at strength {row.strength:g}"
        for row in reversed(worst.values())
        if row.failures[REFUSAL] >= unsteered.failures[REFUSAL] + MORE_REFUSALS
    ]
    if counts:
        usual = f"{unsteered.failures[REFUSAL]:.0%} of the sweep's answers are refusals unsteered"
        yield f"Steering makes the model decline: {usual}, against {_listed(counts)}."


def _amount(difference: Difference) -> str:
    return f"{difference.mean:+.2f} [{difference.low:+.2f}, {difference.high:+.2f}]"


def _listed(names: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
