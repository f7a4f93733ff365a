"""`report.html`, which needs no other file and no network, and its figures as `figures/*.svg`."""

import base64
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from jobs.compare.comparison import Comparison, ComparisonProtocol, generate_command
from jobs.compare.exports import write_answers, write_facts, write_pairs
from jobs.compare.figures import Figures, Panel, colours_for, draw_figures
from jobs.compare.templates import number_text, templates
from jobs.run import history
from jobs.run.folder import Run
from jobs.sharing import WITHHELD, shared_message, shared_path, shared_value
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


def write_run_report(run: Run) -> None:
    comparison = Comparison.load(run.path)
    assert comparison
    write_report(run.path, comparison, run)


def write_report(folder: Path, comparison: Comparison, run: Run | None) -> None:
    """Write the page, its figures, and the answers for a spreadsheet."""
    write_answers(folder, comparison.answers)
    write_facts(folder, comparison.fact_answers)
    write_pairs(folder, comparison.pair_changes)
    comparison = _redacted(comparison)
    template = templates().get_template("report.html")
    page = template.render(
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
    with atomic_write(folder / "report.html") as file:
        file.write(page.encode(errors="replace"))


def _redacted(comparison: Comparison) -> Comparison:
    """Return the comparison with each setting as `jobs.sharing` shows it. Class names and default requests stay."""
    judge_names = {judge.name: shared_value("judge", judge.name) for judge in comparison.judges}

    def with_judges_renamed(result: Result) -> Result:
        style = {judge_names[name]: estimate for name, estimate in result.judges.items()}
        good = {judge_names[name]: estimate for name, estimate in result.good_by_judge.items()}
        return replace(result, judges=style, good_by_judge=good)

    return replace(
        comparison,
        model=shared_value("model", comparison.model),
        judges=[replace(judge, name=judge_names[judge.name]) for judge in comparison.judges],
        results=[with_judges_renamed(result) for result in comparison.results],
        differences=[replace(row, judge=judge_names[row.judge]) for row in comparison.differences],
        notes=[shared_message(note, judge_names) for note in comparison.notes],
        protocol=_redacted_protocol(comparison.protocol),
    )


def _redacted_protocol(protocol: ComparisonProtocol) -> ComparisonProtocol:
    ask = {label: text if text in ("", default_request(label)) else WITHHELD for label, text in protocol.ask.items()}
    contrast = {label: text if text == label else WITHHELD for label, text in protocol.contrast.items()}
    embedding_model = shared_value("embedding_model", protocol.embedding_model)
    redacted = replace(protocol, ask=ask, contrast=contrast, embedding_model=embedding_model)
    if protocol.system:
        redacted = replace(redacted, system=WITHHELD)
    if protocol.prompt_template:
        redacted = replace(redacted, prompt_template=shared_path(protocol.prompt_template))
    return redacted


def _shared_command(folder: Path, verdict: Verdict, comparison: Comparison) -> str:
    is_outside = Path(verdict.file).is_absolute()
    file = shared_path(verdict.file) if is_outside else f"./{folder.resolve().name}/{verdict.file}"
    return generate_command(file, verdict, comparison)


def _write_figures(folder: Path, comparison: Comparison) -> dict[str, dict[str, str]]:
    """Write each figure as SVG. Return the data URLs for the page, by figure and layout."""
    addresses = {}
    for name, panels in Figures(comparison).panels().items():
        if not panels:
            (folder / f"{name}.svg").unlink(missing_ok=True)  # an earlier comparison's
            continue
        columns = 2 if len(comparison.labels) in (2, 4) and name != "good" else 3
        wide, addresses[name] = figure_and_data_urls(panels, min(len(panels), columns))
        with atomic_write(folder / f"{name}.svg") as file:
            file.write(wide)
    return addresses


def figure_and_data_urls(panels: Sequence[Panel], columns: int) -> tuple[bytes, dict[str, str]]:
    """Return a figure as SVG, and its data URL for each layout. The narrow layout is a single column, for phones."""
    layouts = {"wide": columns}
    if 1 < len(panels) <= NARROW_PANELS:
        layouts["narrow"] = 1
    svgs = dict(zip(layouts, draw_figures(panels, list(layouts.values())), strict=True))
    urls = {layout: f"data:image/svg+xml;base64,{base64.b64encode(svg).decode()}" for layout, svg in svgs.items()}
    return svgs["wide"], urls


def _examples(comparison: Comparison, verdict: Verdict) -> list[list[Answer]]:
    """Return the unsteered, prompted and steered answers to the first test prompts.

    The order of the prompts does not depend on the answers, so the examples are not cherry-picked.
    """
    prompts = comparison.protocol.prompts[0]
    answers = {}
    for answer in comparison.answers:
        if answer.stage == TEST and answer.kind == prompts.kind and answer.setting.label == verdict.label:
            answers[answer.prompt, answer.setting.method] = answer

    methods = (UNSTEERED, PROMPTED, verdict.favoured)
    examples = []
    for prompt in map(transcript, prompts.test[:EXAMPLES]):
        examples.append([answers[prompt, method] for method in methods if (prompt, method) in answers])
    return examples


def _mistakes(comparison: Comparison) -> dict[str, list[FactAnswer]]:
    """Return, by label, the answers to the test's questions that the favoured vector gets wrong."""
    favoured = {verdict.label: verdict.favoured for verdict in comparison.verdicts}
    wrong: dict[str, list[FactAnswer]] = {label: [] for label in favoured}
    for answer in comparison.fact_answers:
        method, label, _ = answer.setting
        if answer.stage == TEST and favoured.get(label) == method and not answer.is_right:
            wrong[label].append(answer)
    return wrong


def _explorer(comparison: Comparison) -> dict[str, Any]:
    """Return the data for the page's script. Its slider moves by share, unless the user fixed the strengths."""
    by_share = not comparison.protocol.strengths
    rows = {(row.method, row.label, row.strength): row for row in comparison.sweep + comparison.results}
    tested = {(row.method, row.label, row.strength) for row in comparison.results}
    recommended = comparison.recommended
    stops = comparison.protocol.shares or LADDER

    def entry(answer: Answer) -> dict[str, Any]:
        share = rows[answer.setting].residual_share
        slider_stop = answer.setting.strength
        if by_share and answer.setting.strength:
            slider_stop = min(stops, key=lambda stop: abs(stop - share))
        first_judge_score = next(iter(answer.style.values()))
        return {
            **answer.setting._asdict(),
            "share": share,
            "stop": slider_stop,
            "is_chosen": answer.setting in tested,
            "is_recommended": answer.setting in recommended,
            "failure": answer.failure,
            "prompt": answer.prompt,
            "text": answer.reply.text,
            "style": number_text(first_judge_score),
            "perplexity": number_text(answer.perplexity, ".1f"),
            "relevance": number_text(answer.relevance),
        }

    prompts = []
    for prompt_set in comparison.protocol.prompts:
        sweep = [transcript(prompt) for prompt in prompt_set.sweep]
        test = [transcript(prompt) for prompt in prompt_set.test]
        prompts.append({"kind": prompt_set.kind, SWEEP: sweep, TEST: test})
    shown = (answer for answer in comparison.answers if answer.setting.label in comparison.drawn_labels)
    return {"by_share": by_share, "prompts": prompts, "answers": [entry(answer) for answer in shown]}
