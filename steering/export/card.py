"""What a vector says of itself: the rows that `stylevec info` prints, and a model card with the same."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from huggingface_hub import ModelCardData, metadata_load
from yaml import YAMLError

from steering.model.edits import ADD
from steering.model.names import shared_name
from steering.style import Mix, StyleVector

CARD, SOURCE_CARD = "README.md", "README.base.md"


def facts_of(style: StyleVector) -> dict[str, str]:
    """Only those that are known."""
    scores, refining = style.scores, style.refining
    facts: dict[str, Any] = {
        "label": str(style.label),
        "model": (style.model or "not named") + (f" at {style.revision[:10]}" if style.revision else ""),
        "method": style.method + (f", from {refining.started_from}" if refining else ""),
        "learned from": refining and refining.improved and refining.sources,
        "mode": style.mode != ADD and style.mode,
        "layers": ", ".join(map(str, style.layers)),
        "width": str(style.vector.shape[1]),
        "sentences": style.count and f"{style.count:,} of its class, {style.count_others:,} of the others",
        "run": style.complete is False and "unfinished",
        "size": style.residual_share and f"{style.residual_share:.1%} of the residual at strength 1",
        "strength": _strength(style),
        "good answers": "not measured",
    }
    if scores:
        asked = "" if scores.good_asked is None else f"{scores.good_asked:.2f} for asking and "
        facts["good answers"] = f"{scores.good:.2f}, against {asked}{scores.good_unsteered:.2f} unsteered"
        facts["judged by"] = f"{scores.judge}, on {scores.prompts} test prompts"
        facts["facts kept"] = scores.facts_kept is not None and f"{scores.facts_kept:.0%}"
    return {name: value for name, value in facts.items() if value}


def _strength(style: StyleVector) -> str:
    if style.recommended_strength is None:
        return "none is recommended yet, so 1 is used" if style.usable else "none was found that helps"
    where = ", on the answer only" * style.answer_only
    return f"{style.strength:g}{where}, chosen by {style.strength_from or 'the comparison'}"


def write_card(folder: Path, mix: Mix, kind: Literal["adapter", "checkpoint"], how: str) -> None:
    model = mix.whole.model
    data = ModelCardData(
        base_model=None if Path(model).exists() else model,
        library_name="peft" if kind == "adapter" else "transformers",
        pipeline_tag="text-generation",
        tags=["stylevec", "steering-vector", *["lora"] * (kind == "adapter")],
        **_licence(folder / SOURCE_CARD),
    )
    labels = " and ".join(_inert(str(style.label)) for style in mix.styles)
    lines = [
        f"---\n{data.to_yaml()}\n---\n",
        f"# {_inert(shared_name(model))}, steered with {labels}\n",
        f"This {kind} was exported by stylevec. {how} Every position is steered, the prompt's too.",
    ]
    for style, strength in mix.parts:
        facts = facts_of(style) | {"exported at": f"strength {strength:g}"}
        if mix.shares_requests and style.refining and style.refining.request:
            facts["request"] = style.refining.request
        facts["model"] = facts["model"].replace(style.model, shared_name(style.model))
        lines += ["\n| | |\n|---|---|", *(f"| {name} | {_inert(value)} |" for name, value in facts.items())]
    if any(style.scores for style in mix.styles):
        lines.append("\nScores are those of each vector alone, at its recommended strength.")
    (folder / CARD).write_text("\n".join(lines) + "\n", "utf-8", "replace")


def _licence(card: Path) -> dict[str, Any]:
    """A checkpoint is a copy of its model, so that licence holds for it."""
    with suppress(OSError, ValueError, YAMLError):
        return {key: value for key, value in (metadata_load(card) or {}).items() if key.startswith("license")}
    return {}


def _inert(text: str) -> str:
    """On one line, and with nothing that Markdown or HTML would act on."""
    return re.sub(r"[\\`*_\[\]<>|&~$#:@]|(?<=www)\.", lambda mark: f"&#{ord(mark[0])};", " ".join(text.split()))
