"""The verdict on each class: what to use, in one sentence, and what should give pause."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from steering.evaluation.baselines import PROMPTED, RANDOM, TOGETHER, UNSTEERED
from steering.evaluation.curve import TIE
from steering.evaluation.evaluator import REFUSAL
from steering.evaluation.results import LEVEL, Difference, Recommendation, Result, Verdict
from steering.evaluation.scores import BROKEN

MORE_REFUSALS = 0.2  # a share of refusals this far above the unsteered model's earns a caution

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
    """Return the verdict on one class.

    `favoured` is the vector that the sweep chose. No other is advised, whatever its luck on the test.
    """
    kind = findings.results[0].kind
    rows = {row.method: row for row in findings.results if (row.label, row.kind) == (label, kind)}
    vectors = {row.method: row for row in findings.best if row.label == label and not row.same_as}
    vector = vectors[favoured]

    rivals = [name for name, row in vectors.items() if row.within_budget]
    rivals.sort(key=lambda name: name != favoured)  # the favoured vector wins ties
    if PROMPTED in rows:
        rivals.append(PROMPTED)
    judges = rows[UNSTEERED].good_by_judge
    rankings = [_Ranking(judge, rivals, _leads(findings.differences, label, judge)) for judge in judges]
    deciding = rankings[0]
    dissenters = [ranking for ranking in rankings[1:] if rivals and not ranking.agrees_with(deciding)]

    if findings.is_judge_weak:
        advice = UNSTEERED
        text = "Nothing can be recommended, since the judge cannot tell this style from the others."
    else:
        leads_in_chats = _leads(findings.differences_in_chats, label, deciding.judge)
        advice = _advice(vector, rows, deciding.between, leads_in_chats)
        text = _sentence(advice, vector, rows)

    cautions = [f"The {ranking.judge} judge disagrees: {ranking.dissent()}" for ranking in dissenters]
    cautions += _refusal_cautions([row for row in findings.sweep if row.label == label])
    if RANDOM in rows and deciding.between[RANDOM, UNSTEERED].is_clear_gain:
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
        winner=deciding.winner if rivals else None,
        ranking=deciding.finding(rows[UNSTEERED].answers) if rivals else "",
        judges_agree=not dissenters,
    )


def _leads(differences: Sequence[Difference], label: str, judge: str) -> Leads:
    return {(row.first, row.second): row for row in differences if (row.label, row.judge) == (label, judge)}


def _advice(vector: Recommendation, rows: Mapping[str, Result], leads: Leads, leads_in_chats: Leads) -> str:
    """Return the method to advise. That is the vector if it passed, unless another way is clearly better."""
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
    harms = []
    if BROKEN in breaches:
        harms.append("breaks answers")
    skills = [name for name in breaches if name != BROKEN]
    if skills:
        harms.append(f"loses {_listed(skills)}")
    return " and ".join(harms)


@dataclass(frozen=True)
class _Ranking:
    """How one judge ranks the rivals. Of two that are equal, the earlier leads."""

    judge: str
    rivals: Sequence[str]
    between: Leads

    @property
    def leader(self) -> str:
        return max(self.rivals, key=lambda name: self.between[name, UNSTEERED].mean)

    @property
    def gain(self) -> Difference:
        return self.between[self.leader, UNSTEERED]

    @property
    def unclear_leads(self) -> list[Difference]:
        """Return the leader's differences from the rivals that it does not clearly beat."""
        leads = [self.between[self.leader, name] for name in self.rivals if name != self.leader]
        unclear = [lead for lead in leads if not lead.is_clear_gain]
        return sorted(unclear, key=lambda lead: lead.mean)

    @property
    def winner(self) -> str | None:
        return self.leader if self.gain.is_clear_gain and not self.unclear_leads else None

    def agrees_with(self, other: "_Ranking") -> bool:
        """Return whether two judges agree that nothing gains, or else on the leader and on whether it clearly wins."""
        if self.gain.is_clear_gain != other.gain.is_clear_gain:
            return False
        if not self.gain.is_clear_gain:
            return True
        other_leader_ties = self.between[other.leader, UNSTEERED].mean >= self.gain.mean - TIE
        return self.winner == other.winner and other_leader_ties

    def finding(self, prompts: int) -> str:
        if self.winner:
            return f"The clear winner is {self.winner}, at {_with_interval(self.gain)} against the unsteered model."
        if self.gain.high < 0:
            return "No clear winner: the unsteered model gives more good answers than any method."

        opening = "No clear winner: "
        if self.gain.is_clear_gain:
            opening += f"{self.leader} is clearly above the unsteered model, but "
            unclear = self.unclear_leads
        else:
            unclear = [self.gain]
        names = _listed([f"{lead.second} ({_with_interval(lead)})" for lead in unclear])
        if all(max(-lead.low, lead.high) <= LEVEL for lead in unclear):
            return f"{opening}{self.leader} is level with {names}."
        count = "1 prompt is" if prompts == 1 else f"{prompts} prompts are"
        return f"{opening}{count} too few to tell {self.leader} from {names}."

    def dissent(self) -> str:
        if not self.gain.is_clear_gain:
            return "by it, no method is clearly above the unsteered model."
        if self.winner:
            return f"by it, the clear winner is {self.winner}."
        return f"by it, {self.leader} gives the most good answers, clearly more than unsteered but with no clear win."


def _refusal_cautions(swept: Sequence[Result]) -> list[str]:
    """Return a caution if steering makes the model decline.

    It goes by the whole sweep, since the chosen strength is the one that avoids refusals.
    """
    unsteered_share = next(row.failures[REFUSAL] for row in swept if row.method == UNSTEERED)
    by_refusals = sorted(swept, key=lambda row: (row.failures[REFUSAL], -abs(row.strength)))
    worst_by_method = {row.method: row for row in by_refusals}  # a method's last row is its worst
    shares = [
        f"{row.failures[REFUSAL]:.0%} for {row.method} at strength {row.strength:g}"
        for row in reversed(worst_by_method.values())
        if row.failures[REFUSAL] >= unsteered_share + MORE_REFUSALS
    ]
    if not shares:
        return []
    usual = f"{unsteered_share:.0%} of the sweep's answers are refusals unsteered"
    return [f"Steering makes the model decline: {usual}, against {_listed(shares)}."]


def _with_interval(difference: Difference) -> str:
    return f"{difference.mean:+.2f} [{difference.low:+.2f}, {difference.high:+.2f}]"


def _listed(names: Sequence[str]) -> str:
    if len(names) == 1:
        return names[0]
    return f"{', '.join(names[:-1])} and {names[-1]}"
