"""How `generate` gets its tokens: from the packed decoder where that serves the request, and else from transformers."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor

from steering.model.continuation import continue_rows, end_tokens, require_room
from steering.model.language_model import LanguageModel
from steering.model.scope import outside_all_scopes
from steering.model.steered import steering_here
from steering.passes.answers import Answers, Choose, OnEnd
from steering.passes.decoder import Decoder, static_batches
from steering.passes.packed.decoder import PackedDecoder
from steering.passes.packed.families import why_not_packed
from steering.passes.packing import Rows

SAMPLING_DEFAULTS = {"temperature": 1.0, "top_k": 50, "top_p": 1.0, "min_p": None}  # as in transformers
PACKED_OPTIONS = {"do_sample", "repetition_penalty", "streamer", *SAMPLING_DEFAULTS}
CPU_ROWS = 64  # More rows at a time are hardly faster there, and the first answers would come later.
SAMPLED_WEIGHTS = 32  # of each tensor, to notice that a model has been changed in place


class Edits(NamedTuple):
    layers: list[int]
    by_layer: Tensor
    answer_only: bool


def continuations(
    lm: LanguageModel,
    rows: Rows,
    max_new_tokens: int,
    check: Any,
    options: Mapping[str, Any],
    on_end: OnEnd = lambda *_: None,
) -> list[list[int]]:
    """Return each row's new tokens, steered by the `apply` blocks around the call. `check` sees all logits first."""
    require_room(lm, max(map(len, rows)), max_new_tokens)

    def should_stop(row: int, tokens: list[int]) -> bool:
        return lm.chat.has_begun_next_turn(rows[row], tokens)

    rows_at_a_time = CPU_ROWS if lm.device.type == "cpu" else None
    answers = Answers(
        len(rows), end_tokens(lm), max_new_tokens, should_stop, rows_at_a_time=rows_at_a_time, on_end=on_end
    )
    is_usual = options.keys() <= PACKED_OPTIONS and not lm.model.generation_config.stop_strings
    edits = _edits_here(lm) if is_usual else None
    decoder = _packed_decoder(lm) if edits else None
    if not edits or not decoder:
        options = {**options, "logits_processor": [check, *(options.get("logits_processor") or ())]}
        for batch in static_batches(lm, rows, answers):
            outputs = continue_rows(lm, [rows[row] for row in batch], max_new_tokens, **options)
            for row, tokens in zip(batch, outputs, strict=True):
                answers.tokens[row] = tokens
                on_end(row, tokens)
        return answers.tokens

    streamer = options.get("streamer")
    answers.choose = _chooser(lm, rows, answers, check, options)
    if streamer:
        streamer.put(torch.tensor(rows))
    with outside_all_scopes():  # the decoder does the steering
        decoder.fill(rows, edits.layers, edits.by_layer.expand(len(rows), -1, -1), answers, edits.answer_only)
    if streamer:
        streamer.end()
    return answers.tokens


def _edits_here(lm: LanguageModel) -> Edits | None:
    """Return what the open `apply` blocks do, or None if one edit for each layer cannot express it."""
    blocks = steering_here(lm.model)
    if not blocks:
        return Edits([lm.depth - 1], torch.zeros(1, lm.width), answer_only=False)
    are_added = all(block.edits.shape[-1] == lm.width for block in blocks)
    is_simple = len({block.answer_only for block in blocks}) == 1 and all(block.is_uniform for block in blocks)
    if not is_simple or (len(blocks) > 1 and not are_added):
        return None
    by_layer: dict[int, Tensor] = {}
    for block in blocks:
        for layer, edit in zip(block.layers, block.edits, strict=True):
            by_layer[layer % lm.depth] = edit + by_layer.get(layer % lm.depth, 0)
    layers = sorted(by_layer)
    return Edits(layers, torch.stack([by_layer[layer] for layer in layers]), blocks[0].answer_only)


def _packed_decoder(lm: LanguageModel) -> Decoder | None:
    """Its self-check takes several passes of the model, so it is kept for as long as the weights stay."""
    if why_not_packed(lm.model, allow_steering=True):
        return None
    weights = list(lm.model.parameters())
    samples = torch.cat([weight.detach().flatten()[:SAMPLED_WEIGHTS].float() for weight in weights])
    versions = [(weight.data_ptr(), weight.is_inference() or weight._version) for weight in weights]
    state = (versions, samples.cpu().numpy().tobytes())
    if not lm.kept_decoder or lm.kept_decoder[0] != state:
        with outside_all_scopes():
            # It lives as long as the user's model, so it holds no copy of the weights.
            lm.kept_decoder = state, Decoder(lm, allow_steering=True, prepacks=False)
    decoder: Decoder = lm.kept_decoder[1]
    return decoder if isinstance(decoder.path, PackedDecoder) else None


def _chooser(
    lm: LanguageModel, prompts: Sequence[Sequence[int]], answers: Answers, check: Any, options: Mapping[str, Any]
) -> Choose:
    """It uses transformers' own processors, so that a seed gives the same answer on both ways."""
    penalty = options.get("repetition_penalty") or 1.0
    warpers = _warpers(lm, options) if options.get("do_sample") else None
    streamer = options.get("streamer")

    def choose(rows: Sequence[int], _: Sequence[int], logits: Tensor) -> Tensor:
        logits = check(None, logits.to(torch.float32, copy=True))
        if penalty != 1:
            penalise = transformers.RepetitionPenaltyLogitsProcessor(float(penalty))
            for place, row in enumerate(rows):
                so_far: Any = torch.tensor([[*prompts[row], *answers.tokens[row]]], device=logits.device)
                logits[place] = penalise(so_far, logits[place][None])[0]
        if warpers is None:
            chosen = logits.argmax(dim=-1)
        else:
            chosen = torch.multinomial(warpers(None, logits).softmax(dim=-1), 1)[:, 0]
        if streamer:
            streamer.put(chosen.cpu())
        return chosen

    return choose


def _warpers(lm: LanguageModel, options: Mapping[str, Any]) -> Any:
    def value_of(name: str) -> Any:
        configured = getattr(lm.model.generation_config, name, None)
        return options.get(name, SAMPLING_DEFAULTS[name] if configured is None else configured)

    warpers = transformers.LogitsProcessorList()
    if value_of("temperature") not in (None, 1):
        warpers.append(transformers.TemperatureLogitsWarper(float(value_of("temperature"))))
    if value_of("top_k"):
        warpers.append(transformers.TopKLogitsWarper(value_of("top_k")))
    if value_of("top_p") not in (None, 1):
        warpers.append(transformers.TopPLogitsWarper(value_of("top_p")))
    if value_of("min_p"):
        warpers.append(transformers.MinPLogitsWarper(value_of("min_p")))
    return warpers
