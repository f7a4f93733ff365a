"""The vectors that a command is given: --vector with --strength, and `info`."""

import logging
import operator
from argparse import Action, ArgumentParser, Namespace
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from jobs.cli.flags import flag_type
from jobs.settings import DEFAULT_MODEL, ModelSettings, values
from jobs.wording import printable
from steering.errors import InputError

if TYPE_CHECKING:
    from steering import LanguageModel
    from steering.style import Mix, StyleVector

log = logging.getLogger(__name__)

VECTOR_FILE = "ours, a GGUF, or hf:OWNER/NAME/FILE"


class VectorArgument(NamedTuple):
    """A vector's file as named on the command line, with its --strength if it has one."""

    path: Path
    strength: float | None


class InOrder(Action):
    """Keeps vectors and strengths in one list, since their order pairs them."""

    def __call__(self, parser: ArgumentParser, namespace: Namespace, value: Any, option: str | None = None) -> None:
        if isinstance(value, Path | float):  # argparse also calls it for a positional that was left out
            namespace.vectors = [*namespace.vectors, value]


def add_vector_flags(add_argument: Any) -> None:
    in_order: dict[str, Any] = {"action": InOrder, "dest": "vectors", "default": []}
    add_argument(
        "--vector", type=flag_type(values.path), metavar="FILE", help=f"{VECTOR_FILE}; several add up", **in_order
    )
    add_argument(
        "--strength",
        type=flag_type(values.finite_float),
        metavar="S",
        help="of the vector before it (default: recommended, or 1)",
        **in_order,
    )
    add_argument(
        "--layers",
        dest="only_layers",
        type=flag_type(values.layers),
        metavar="N,N",
        help="use only these of its layers",
    )


def pair_with_strengths(arguments: Sequence[Path | float]) -> list[VectorArgument]:
    """Give each file the strength that follows it on the command line."""
    if len(arguments) == 2 and isinstance(arguments[0], float):  # with one vector, the order cannot mislead
        arguments = arguments[::-1]
    vectors: list[VectorArgument] = []
    for argument in arguments:
        if isinstance(argument, Path):
            vectors.append(VectorArgument(argument, None))
        elif vectors and vectors[-1].strength is None:
            vectors[-1] = VectorArgument(vectors[-1].path, argument)
        else:
            raise InputError(
                f"--strength {argument:g} belongs to no vector. Write --vector FILE --strength S for each."
            )
    return vectors


def read_mix(vectors: Sequence[VectorArgument], layers: Sequence[int] | None = None, mode: str | None = None) -> "Mix":
    from jobs.run.styles import read_style
    from steering.style import Mix

    styles = []
    strengths = []
    for path, strength in vectors:
        style = read_style(path)
        if layers:
            style = style.on_layers(layers)
        if strength is None:
            # A stored strength holds only for the mode in which it was chosen.
            is_stored_mode = mode in (None, style.mode)
            if is_stored_mode and not style.usable:
                raise InputError(f"{path} was found to have no usable strength. Choose one with --strength.")
            strength = style.strength if is_stored_mode else 1.0
        styles.append(style)
        strengths.append(strength)
    return Mix(styles, strengths)


def load_model_for(mix: "Mix", settings: ModelSettings) -> tuple["LanguageModel", "Mix"]:
    """Return the model that the flags or the vectors name, and the vectors as they apply to it."""
    from jobs.run.model import load_model

    if not mix.styles:
        return load_model(settings, settings.model or DEFAULT_MODEL, settings.revision, settings.dtype), mix
    if not settings.model and not _combined(mix.styles).model:
        log.warning("The vector's file names no model, so %s is taken. --model names another.", DEFAULT_MODEL)
        settings = replace(settings, model=DEFAULT_MODEL)
    mix = on_model(mix, settings)
    return load_model(settings, mix.styles[0].model, mix.styles[0].revision, settings.dtype), mix


def _combined(styles: Sequence["StyleVector"]) -> "StyleVector":
    """Return one vector with the model and the layers of all. Adding them up checks that they agree."""
    return reduce(operator.add, [replace(style, mode="add") for style in styles])


def on_model(mix: "Mix", settings: ModelSettings) -> "Mix":
    """Return the vectors as they apply to the model that --model names, or else to their own.

    Their own model must not have changed since they were made.
    """
    from jobs.run.model import fingerprint_of
    from steering.model.architecture import depth
    from steering.model.loading import load_config
    from steering.model.names import shared_name

    combined = _combined(mix.styles)
    model = settings.model or combined.model
    if not settings.model and shared_name(model).startswith("./") and not Path(model).is_dir():
        raise InputError(f"The vector's model was in {model}, which is not here. Name its folder with --model.")
    has_same_name = model == combined.model
    stored_revision = combined.revision if has_same_name else None
    revision = settings.revision or stored_revision
    config = load_config(model, revision=revision, trust_remote_code=settings.trust_remote_code)
    for style in mix.styles:
        style.require_fit(config, model)

    if combined.model_fingerprint and Path(model).is_dir():
        is_same_model = fingerprint_of(model, None) == combined.model_fingerprint
    else:
        is_same_model = has_same_name
    if not is_same_model and not settings.model:
        raise InputError(
            f"The model in {model} has changed since the vector was made: its weights, config or tokenizer differ. "
            "Name a copy of the original with --model, or make the vector again."
        )
    if combined.model and not is_same_model:
        log.warning("The vector was made for %s, and may not steer the model in %s.", combined.model, model)

    styles = []
    for style in mix.styles:
        layers = tuple(layer % depth(config) for layer in style.layers)
        scores = style.scores if is_same_model else None
        styles.append(replace(style, model=model, revision=revision, layers=layers, scores=scores))
    return replace(mix, styles=styles)


def add_info_flags(parser: ArgumentParser) -> None:
    parser.add_argument("file", type=flag_type(values.path), metavar="FILE", help=VECTOR_FILE)


def info(args: Namespace) -> None:
    """Print a style vector's model, method, layers, strength and scores."""
    from jobs.run.styles import read_style
    from steering.export.card import facts_of

    for name, value in facts_of(read_style(args.file)).items():
        print(f"{name:<14}{printable(value)}")
