"""What a vector says of itself: the rows that `stylevec info` prints, and a model card with the same."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from huggingface_hub import ModelCardData, metadata_load
from yaml import YAMLError

from steering.model.edits import ADD
from steering.model.names import shared_name
from steering.style import HeldOutScores, Mix, StyleVector

CARD = "README.md"
SOURCE_CARD = "README.base.md"  # the base model's card, in an exported checkpoint


def facts_of(style: StyleVector) -> dict[str, str]:
    """Return the facts that are known of a vector, as text by their headings."""
    refining = style.refining
    facts = {"label": str(style.label), "model": style.model or "not named", "method": style.method}
    if style.revision:
        facts["model"] += f" at {style.revision[:10]}"
    if refining:
        facts["method"] += f", from {refining.started_from}"
    if refining and refining.improved:
        facts["learned from"] = refining.sources
    if style.mode != ADD:
        facts["mode"] = style.mode
    facts["layers"] = ", ".join(map(str, style.layers))
    facts["width"] = str(style.vector.shape[1])
    if style.count:
        facts["sentences"] = f"{style.count:,} of its class, {style.count_others:,} of the others"
    if style.complete is False:
        facts["run"] = "unfinished"
    if style.residual_share:
        facts["size"] = f"{style.residual_share:.1%} of the residual at strength 1"
    facts["strength"] = _strength(style)
    facts |= _score_facts(style.scores)
    return {name: value for name, value in facts.items() if value}


def _score_facts(scores: HeldOutScores | None) -> dict[str, str]:
    if scores is None:
        return {"good answers": "not measured"}
    asked = "" if scores.good_asked is None else f"{scores.good_asked:.2f} for asking and "
    facts = {
        "good answers": f"{scores.good:.2f}, against {asked}{scores.good_unsteered:.2f} unsteered",
        "judged by": f"{scores.judge}, on {scores.prompts} test prompts",
    }
    if scores.facts_kept is not None:
        facts["facts kept"] = f"{scores.facts_kept:.0%}"
    return facts


def _strength(style: StyleVector) -> str:
    if style.recommended_strength is None:
        return "none is recommended yet, so 1 is used" if style.usable else "none was found that helps"
    where = ", on the answer only" if style.answer_only else ""
    return f"{style.strength:g}{where}, chosen by {style.strength_from or 'the comparison'}"


def write_card(folder: Path, mix: Mix, kind: Literal["adapter", "checkpoint"], how: str) -> None:
    model = mix.combined.model
    tags = ["stylevec", "steering-vector"]
    if kind == "adapter":
        tags.append("lora")
    data = ModelCardData(
        base_model=None if Path(model).exists() else model,
        library_name="peft" if kind == "adapter" else "transformers",
        pipeline_tag="text-generation",
        tags=tags,
        **_licence(folder / SOURCE_CARD),
    )
    labels = " and ".join(_escaped(str(style.label)) for style in mix.styles)
    lines = [
        f"---\n{data.to_yaml()}\n---\n",
        f"# {_escaped(shared_name(model))}, steered with {labels}\n",
        f"This {kind} was exported by stylevec. {how} Every position is steered, the prompt's too.",
    ]
    for style, strength in mix.parts:
        facts = facts_of(style) | {"exported at": f"strength {strength:g}"}
        if mix.shares_requests and style.refining and style.refining.request:
            facts["request"] = style.refining.request
        facts["model"] = facts["model"].replace(style.model, shared_name(style.model))
        lines.append("\n| | |\n|---|---|")
        lines += [f"| {name} | {_escaped(value)} |" for name, value in facts.items()]
    if any(style.scores for style in mix.styles):
        lines.append("\nScores are those of each vector alone, at its recommended strength.")
    (folder / CARD).write_text("\n".join(lines) + "\n", "utf-8", "replace")


def _licence(card: Path) -> dict[str, Any]:
    """Return the licence fields of the base model's card. A checkpoint is a copy of the model, so they hold for it."""
    with suppress(OSError, ValueError, YAMLError):
        metadata = metadata_load(card) or {}
        return {key: value for key, value in metadata.items() if key.startswith("license")}
    return {}


def _escaped(text: str) -> str:
    """Return the text on one line, with every character escaped that Markdown or HTML would act on."""
    line = " ".join(text.split())
    return re.sub(r"[\\`*_\[\]<>|&~$#:@]|(?<=www)\.", lambda mark: f"&#{ord(mark[0])};", line)
