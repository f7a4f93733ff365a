"""`report.html`, which needs no other file and no network, and its figures as `figures/*.svg`."""

import base64
import math
import shlex
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import jinja2

from jobs.compare.comparison import Comparison, generate_command
from jobs.compare.exports import write_answers, write_facts, write_pairs
from jobs.compare.figures import Figures, Panel, colours_for, drawn
from jobs.run import history
from jobs.run.folder import Run
from jobs.sharing import WITHHELD, shared_message, shared_path, shared_value
from jobs.wording import duration
from steering.evaluation.baselines import PROMPTED, UNSTEERED
from steering.evaluation.bench import SWEEP, TEST
from steering.evaluation.class_names import default_request
from steering.evaluation.evaluator import FAILURES
from steering.evaluation.facts import SKILLS
from steering.evaluation.geometry import SETTLED_COSINE
from steering.evaluation.prompt_sets import transcript
from steering.evaluation.results import Result, Verdict
from steering.evaluation.scores import Answer, FactAnswer
from steering.evaluation.sweep import LADDER
from steering.files import atomic_write

EXAMPLES = 3
NARROW_PANELS = 18  # a figure with more is not drawn again for phones


def templates(package: str = "jobs.compare") -> jinja2.Environment:
    """The package's own pages, and the report's parts."""
    environment = jinja2.Environment(
        loader=jinja2.ChoiceLoader([jinja2.PackageLoader(own, "page") for own in (package, "jobs.compare")]),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"number": _number, "duration": duration, "command": shlex.join}
    return environment


def write_run_report(run: Run) -> None:
    comparison = Comparison.load(run.path)
    assert comparison
    write_report(run.path, comparison, run)


def write_report(folder: Path, comparison: Comparison, run: Run | None) -> None:
    """Write the page, its figures, and the answers for a spreadsheet."""
    write_answers(folder, comparison.answers)
    write_facts(folder, comparison.fact_answers)
    write_pairs(folder, comparison.pair_changes)
    comparison = _for_others(comparison)
    page = (
        templates()
        .get_template("report.html")
        .render(
            **vars(comparison),
            name=folder.resolve().name,
            kinds=comparison.protocol.kinds,
            colours=colours_for(comparison.methods),
            commands=[_shared_command(folder, verdict, comparison) for verdict in comparison.verdicts],
            figures=_write_figures(folder / "figures", comparison),
            drawn_labels=comparison.drawn_labels,
            on_refining=comparison.on_refining,
            recommended=comparison.recommended,
            chosen_pairs=comparison.chosen_pairs,
            examples={verdict.label: _examples(comparison, verdict) for verdict in comparison.verdicts},
            explorer=_explorer(comparison),
            rows_toward=comparison.rows_toward,
            mistakes=_mistakes(comparison),
            failures=FAILURES,
            skills=SKILLS,
            withheld=WITHHELD,
            has_run=run is not None,
            history=history.read(run) if run else [],
            repeat=history.to_repeat(run) if run else [],
            settled_cosine=SETTLED_COSINE,
        )
    )
    with atomic_write(folder / "report.html") as file:
        file.write(page.encode(errors="replace"))


def _for_others(comparison: Comparison) -> Comparison:
    """Return the comparison with each setting as `jobs.sharing` shows it. A class's name, and our words, stay."""
    protocol = comparison.protocol
    judges = {judge.name: shared_value("judge", judge.name) for judge in comparison.judges}

    def by_judge(result: Result) -> Result:
        styles = {judges[name]: estimate for name, estimate in result.judges.items()}
        goods = {judges[name]: estimate for name, estimate in result.good_by_judge.items()}
        return replace(result, judges=styles, good_by_judge=goods)

    return replace(
        comparison,
        model=shared_value("model", comparison.model),
        judges=[replace(judge, name=judges[judge.name]) for judge in comparison.judges],
        results=list(map(by_judge, comparison.results)),
        differences=[replace(row, judge=judges[row.judge]) for row in comparison.differences],
        notes=[shared_message(note, judges) for note in comparison.notes],
        protocol=replace(
            protocol,
            ask={
                label: text if text in ("", default_request(label)) else WITHHELD
                for label, text in protocol.ask.items()
            },
            contrast={label: text if text == label else WITHHELD for label, text in protocol.contrast.items()},
            system=protocol.system and WITHHELD,
            prompt_template=protocol.prompt_template and shared_path(protocol.prompt_template),
            embedding_model=shared_value("embedding_model", protocol.embedding_model),
        ),
    )


def _shared_command(folder: Path, verdict: Verdict, comparison: Comparison) -> str:
    is_outside = Path(verdict.file).is_absolute()
    file = shared_path(verdict.file) if is_outside else f"./{folder.resolve().name}/{verdict.file}"
    return generate_command(file, verdict, comparison)


def _write_figures(folder: Path, comparison: Comparison) -> dict[str, dict[str, str]]:
    """Returns their addresses for the page."""
    addresses = {}
    for name, panels in Figures(comparison).panels().items():
        if not panels:
            (folder / f"{name}.svg").unlink(missing_ok=True)  # an earlier comparison's
            continue
        columns = 2 if len(comparison.labels) in (2, 4) and name != "good" else 3
        wide, addresses[name] = as_addresses(panels, min(len(panels), columns))
        with atomic_write(folder / f"{name}.svg") as file:
            file.write(wide)
    return addresses


def as_addresses(panels: Sequence[Panel], columns: int) -> tuple[bytes, dict[str, str]]:
    """A figure as SVG, and for a page as a data address. One of several panels also has a single column for phones."""
    layouts = {"wide": columns} | ({"narrow": 1} if 1 < len(panels) <= NARROW_PANELS else {})
    svgs = dict(zip(layouts, drawn(panels, list(layouts.values())), strict=True))
    return svgs["wide"], {key: f"data:image/svg+xml;base64,{base64.b64encode(x).decode()}" for key, x in svgs.items()}


def _examples(comparison: Comparison, verdict: Verdict) -> list[list[Answer]]:
    """The first test prompts, in an order that no answer affects: unsteered, asked, and steered."""
    prompts, methods = comparison.protocol.prompts[0], (UNSTEERED, PROMPTED, verdict.favoured)
    wanted = (TEST, prompts.kind, verdict.label)
    own = {(a.prompt, a.setting.method): a for a in comparison.answers if (a.stage, a.kind, a.setting.label) == wanted}
    shown = map(transcript, prompts.test[:EXAMPLES])
    return [[own[prompt, method] for method in methods if (prompt, method) in own] for prompt in shown]


def _mistakes(comparison: Comparison) -> dict[str, list[FactAnswer]]:
    """By label, the test's questions that the favoured vector gets wrong."""
    favoured = {verdict.label: verdict.favoured for verdict in comparison.verdicts}
    wrong: dict[str, list[FactAnswer]] = {label: [] for label in favoured}
    for answer in comparison.fact_answers:
        method, label, _ = answer.setting
        if answer.stage == TEST and favoured.get(label) == method and not answer.is_right:
            wrong[label].append(answer)
    return wrong


def _explorer(comparison: Comparison) -> dict[str, Any]:
    """What the page's script needs. The slider moves by strength if the user fixed those, and else by share."""
    by_share = not comparison.protocol.strengths
    rows = {(row.method, row.label, row.strength): row for row in comparison.sweep + comparison.results}
    tested, recommended = {(row.method, row.label, row.strength) for row in comparison.results}, comparison.recommended
    stops = comparison.protocol.shares or LADDER

    def entry(answer: Answer) -> dict[str, Any]:
        strength, share = answer.setting.strength, rows[answer.setting].residual_share
        return {
            **answer.setting._asdict(),
            "share": share,
            "stop": min(stops, key=lambda rung: abs(rung - share)) if by_share and strength else strength,
            "is_chosen": answer.setting in tested,
            "is_recommended": answer.setting in recommended,
            "failure": answer.failure,
            "prompt": answer.prompt,
            "text": answer.reply.text,
            "style": _number(next(iter(answer.style.values()))),
            "perplexity": _number(answer.perplexity, ".1f"),
            "relevance": _number(answer.relevance),
        }

    prompts = [
        {"kind": own.kind, SWEEP: list(map(transcript, own.sweep)), TEST: list(map(transcript, own.test))}
        for own in comparison.protocol.prompts
    ]
    shown = (answer for answer in comparison.answers if answer.setting.label in comparison.drawn_labels)
    return {"by_share": by_share, "prompts": prompts, "answers": [entry(answer) for answer in shown]}


def _number(value: float | None, form: str = ".2f") -> str:
    return format(value, form) if value is not None and math.isfinite(value) else "\N{EN DASH}"
