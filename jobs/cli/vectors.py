"""The vectors that a command is given: --vector with --strength, and `info`."""

import logging
import operator
from argparse import Action, ArgumentParser, Namespace
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jobs.cli.flags import flag_type
from jobs.settings import DEFAULT_MODEL, ModelSettings, values
from jobs.wording import printable
from steering.errors import InputError

if TYPE_CHECKING:
    from steering import LanguageModel
    from steering.style import Mix, StyleVector

log = logging.getLogger(__name__)

VECTOR_FILE = "ours, a GGUF, or hf:OWNER/NAME/FILE"

Given = list[tuple[Path, float | None]]  # each file with its --strength


class InOrder(Action):
    """Keeps vectors and strengths in one list, since their order pairs them."""

    def __call__(self, parser: ArgumentParser, namespace: Namespace, value: Any, option: str | None = None) -> None:
        if isinstance(value, Path | float):  # argparse also calls it for a positional that was left out
            namespace.vectors = [*namespace.vectors, value]


def add_vector_flags(add: Any) -> None:
    in_order: dict[str, Any] = {"action": InOrder, "dest": "vectors", "default": []}
    path, number = flag_type(values.path), flag_type(values.finite_float)
    add("--vector", type=path, metavar="FILE", help=f"{VECTOR_FILE}; several add up", **in_order)
    add("--strength", type=number, metavar="S", help="of the vector before it (default: recommended, or 1)", **in_order)
    add(
        "--layers",
        dest="only_layers",
        type=flag_type(values.layers),
        metavar="N,N",
        help="use only these of its layers",
    )


def paired(words: Sequence[Path | float]) -> Given:
    if len(words) == 2 and isinstance(words[0], float):  # with one vector, the order cannot mislead
        words = words[::-1]
    given: Given = []
    for word in words:
        if isinstance(word, Path):
            given.append((word, None))
        elif given and given[-1][1] is None:
            given[-1] = given[-1][0], word
        else:
            raise InputError(f"--strength {word:g} belongs to no vector. Write --vector FILE --strength S for each.")
    return given


def read_mix(given: Given, layers: Sequence[int] | None = None, mode: str | None = None) -> "Mix":
    from jobs.run.styles import read_style
    from steering.style import Mix

    styles, strengths = [], []
    for path, strength in given:
        style = read_style(path)
        if layers:
            style = style.on_layers(layers)
        has_own_mode = mode in (None, style.mode)
        if strength is None and has_own_mode and not style.usable:
            raise InputError(f"{path} was found to have no usable strength. Choose one with --strength.")
        usual = style.strength if has_own_mode else 1.0
        styles.append(style)
        strengths.append(usual if strength is None else strength)
    return Mix(styles, strengths)


def loaded_for(mix: "Mix", settings: ModelSettings) -> tuple["LanguageModel", "Mix"]:
    """Return the model that the flags or the vectors name, and the vectors as they apply to it."""
    from jobs.run.model import load_model

    if not mix.styles:
        return load_model(settings, settings.model or DEFAULT_MODEL, settings.revision, settings.dtype), mix
    if not settings.model and not together(mix.styles).model:
        log.warning("The vector's file names no model, so %s is taken. --model names another.", DEFAULT_MODEL)
        settings = replace(settings, model=DEFAULT_MODEL)
    mix = on_model(mix, settings)
    return load_model(settings, mix.styles[0].model, mix.styles[0].revision, settings.dtype), mix


def together(styles: Sequence["StyleVector"]) -> "StyleVector":
    """Return a vector that has the model and the layers of all, which checks that they agree."""
    return reduce(operator.add, [replace(style, mode="add") for style in styles])


def on_model(mix: "Mix", settings: ModelSettings) -> "Mix":
    """The vectors for the model that --model names, or else for their own, which must be as it was."""
    from jobs.run.model import fingerprint_of
    from steering.model.architecture import depth
    from steering.model.loading import load_config
    from steering.model.names import shared_name

    whole = together(mix.styles)
    model = settings.model or whole.model
    if not settings.model and shared_name(model).startswith("./") and not Path(model).is_dir():
        raise InputError(f"The vector's model was in {model}, which is not here. Name its folder with --model.")
    revision = settings.revision or (whole.revision if model == whole.model else None)
    config = load_config(model, revision=revision, trust_remote_code=settings.trust_remote_code)
    for style in mix.styles:
        style.require_fit(config, model)
    is_own = model == whole.model
    if whole.model_fingerprint and Path(model).is_dir():
        is_own = fingerprint_of(model, None) == whole.model_fingerprint
    if not is_own and not settings.model:
        raise InputError(
            f"The model in {model} has changed since the vector was made: its weights, config or tokenizer differ. "
            "Name a copy of the original with --model, or make the vector again."
        )
    if whole.model and not is_own:
        log.warning("The vector was made for %s, and may not steer the model in %s.", whole.model, model)

    def moved(style: "StyleVector") -> "StyleVector":
        layers = tuple(layer % depth(config) for layer in style.layers)
        return replace(style, model=model, revision=revision, layers=layers, scores=style.scores if is_own else None)

    return replace(mix, styles=list(map(moved, mix.styles)))


def add_info_flags(parser: ArgumentParser) -> None:
    parser.add_argument("file", type=flag_type(values.path), metavar="FILE", help=VECTOR_FILE)


def info(args: Namespace) -> None:
    """Print a style vector's model, method, layers, strength and scores."""
    from jobs.run.styles import read_style
    from steering.export.card import facts_of

    for name, value in facts_of(read_style(args.file)).items():
        print(f"{name:<14}{printable(value)}")
