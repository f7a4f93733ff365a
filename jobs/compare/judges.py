"""A comparison's judges, and the rows of the corpus that they are fitted and tested on."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import torch

from jobs.compare.comparison import JudgeAccuracy, Protocol
from jobs.run.folder import Run
from jobs.run.model import load_model
from jobs.run.styles import refinings
from jobs.settings import ComparisonSettings
from steering.evaluation.answering import Answerer
from steering.evaluation.chat_judge import CHAT, ChatJudge
from steering.evaluation.encoders import Reader
from steering.evaluation.judges import FITTED, Judge, accuracy, fitted_judges, pretrained_judge

ROWS = 2500  # of all classes together
FEWEST_OF_A_CLASS = 100
HELD_OUT_ONE_IN = 5
ASKED_OF_A_CHAT_MODEL = 96  # questions, to measure its accuracy


class JudgeRows(NamedTuple):
    texts: dict[str, list[str]]  # by label
    from_the_run: int

    def part(self, *, is_held_out: bool) -> list[tuple[str, str]]:
        """The classes take turns."""
        rows = [(place, text, label) for label, own in self.texts.items() for place, text in enumerate(own, start=1)]
        return [(text, label) for place, text, label in sorted(rows) if (place % HELD_OUT_ONE_IN == 0) == is_held_out]


def judge_rows(run: Run, labels: Sequence[str]) -> JudgeRows:
    """Never rows of refining's own judge. Those of the vectors are taken only where a class has too few others."""
    # Only rows that pass --max-chars are reworded, and with the others a judge would learn to tell lengths apart.
    rows = run.available if run.manifest.neutral_rows else run.corpus
    is_allowed = ~_is_among(run.refining_rows) if refinings(run) else pc.scalar(True)
    outside, inside = (
        rows.filter(is_allowed & ~_is_among(run.used_rows)),
        run.used_rows.filter(is_allowed),
    )
    texts, borrowed, wanted = {}, 0, max(ROWS // len(labels), FEWEST_OF_A_CLASS)
    for label in labels:
        spare = _texts(outside, label)[:wanted].to_pylist()
        used = _texts(inside, label)
        own = used[::-1][: wanted - len(spare)].to_pylist() if len(spare) < min(FEWEST_OF_A_CLASS, len(used)) else []
        texts[label], borrowed = spare + own, borrowed + len(own)
    return JudgeRows(texts, borrowed)


def load_judges(
    rows: JudgeRows, protocol: Protocol, settings: ComparisonSettings, embed: Reader, answerer: Answerer
) -> tuple[list[Judge | ChatJudge], list[JudgeAccuracy]]:
    names, examples, held_out = list(dict.fromkeys(settings.judge)), *(rows.part(is_held_out=x) for x in (False, True))
    fitted = fitted_judges([name for name in names if name in FITTED], embed, examples)

    def judge(name: str) -> Judge | ChatJudge:
        if model := name.startswith(CHAT) and name.removeprefix(CHAT):
            lm = answerer.lm if model == answerer.lm.name else load_model(settings, model, None, _dtype(answerer))
            return ChatJudge(name, lm, _requests(protocol, rows.texts), answerer.store)
        return fitted.get(name) or pretrained_judge(name, protocol.labels, protocol.judge_labels, answerer.lm.device)

    def measured(own: Judge | ChatJudge) -> JudgeAccuracy:
        count = max(ASKED_OF_A_CHAT_MODEL // len(own.labels), len(own.labels))
        tested = held_out[:count] if isinstance(own, ChatJudge) else held_out
        fitted_on = len(examples) * (own.name in fitted)
        return JudgeAccuracy(
            own.name, accuracy(own.odds, own.labels, tested), len(tested), fitted_on, rows.from_the_run
        )

    judges = list(map(judge, names))
    return judges, list(map(measured, judges))


def _dtype(answerer: Answerer) -> str:
    return "float32" if answerer.lm.model.dtype == torch.float32 else "bfloat16"


def _requests(protocol: Protocol, texts: Mapping[str, Sequence[str]]) -> dict[str, str]:
    """A class with no words is shown by examples."""
    return {
        label: request or "Write in the style of these: " + " / ".join(text[:100] for text in texts[label][:3])
        for label, request in protocol.ask.items()
    }


def _is_among(rows: pa.Table) -> pc.Expression:
    return pc.field("id").isin(rows["id"].combine_chunks())


def _texts(rows: pa.Table, label: str) -> pa.ChunkedArray:
    return rows.filter(pc.field("label") == label)["text"]
