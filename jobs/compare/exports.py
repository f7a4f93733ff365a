"""`answers.csv`, `facts.csv` and `pairs.csv`: a comparison's answers for a spreadsheet. Nothing reads them back."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from jobs.compare.comparison import rounded
from jobs.wording import as_csv
from steering.evaluation.pairs import PairChange
from steering.evaluation.scores import Answer, FactAnswer, Setting
from steering.files import atomic_write


def write_answers(folder: Path, answers: Sequence[Answer]) -> None:
    rows = [_answer_row(answer) for answer in answers]
    header = list(rows[0])
    _write_csv(folder / "answers.csv", [header, *(row.values() for row in rows)])


def write_facts(folder: Path, answers: Sequence[FactAnswer]) -> None:
    header = (*Setting._fields, "stage", "question", "expected", "answer", "right", "skill")
    rows = []
    for answer in answers:
        fact = answer.fact
        expected = "|".join(fact.answers)
        is_right = int(answer.is_right)
        rows.append((*answer.setting, answer.stage, fact.question, expected, answer.reply.text, is_right, fact.skill))
    _write_csv(folder / "facts.csv", [header, *rows])


def write_pairs(folder: Path, changes: Sequence[PairChange]) -> None:
    if changes:
        header = list(vars(changes[0]))
        rows = [vars(change).values() for change in changes]
        _write_csv(folder / "pairs.csv", [header, *rows])


def _answer_row(answer: Answer) -> dict[str, Any]:
    """Return a row by column. The first judge has `style` and `good`, and the others `style:NAME` and `good:NAME`."""
    first, *others = answer.style
    suffixes = {first: ""} | {judge: f":{judge}" for judge in others}
    return {
        **answer.setting._asdict(),
        "stage": answer.stage,
        "kind": answer.kind,
        "prompt": answer.prompt,
        "answer": answer.reply.text,
        "tokens": len(answer.reply.token_ids),
        **{f"style{suffix}": answer.style[judge] for judge, suffix in suffixes.items()},
        "perplexity": answer.perplexity,
        "distinct_pairs": answer.distinct_pairs,
        "relevance": answer.relevance,
        **{f"good{suffix}": int(answer.is_good(judge)) for judge, suffix in suffixes.items()},
        "failure": answer.failure,
    }


def _write_csv(path: Path, rows: Iterable[Iterable[Any]]) -> None:
    text = as_csv(map(rounded, row) for row in rows)
    with atomic_write(path) as file:
        file.write(text.encode("utf-8-sig", "replace"))  # with no byte order mark, Excel guesses the encoding
