"""`export`: a style vector for use outside stylevec."""

import logging
import shlex
from argparse import ArgumentParser, Namespace
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from jobs.cli.flags import add_flags, flag_type
from jobs.cli.vectors import InOrder, VectorArgument, add_vector_flags, on_model, pair_with_strengths, read_mix
from jobs.settings import ModelSettings, values
from jobs.settings.base import flag_name
from jobs.wording import printable
from jobs.work.signals import raising_on_signal
from steering.errors import InputError
from steering.files import atomic_folder

if TYPE_CHECKING:
    from steering import StyleVector
    from steering.style import Mix

log = logging.getLogger(__name__)


def add_export_flags(parser: ArgumentParser) -> None:
    path = flag_type(values.path)
    parser.add_argument(
        "source", nargs="?", action=InOrder, type=path, metavar="FILE|RUN", help="a style vector, or a run with --label"
    )
    parser.add_argument("--label", help="of a run's classes; it takes the method that the comparison favoured")
    add_vector_flags(parser.add_argument)
    add = parser.add_mutually_exclusive_group().add_argument
    add("--gguf", type=path, metavar="OUT", help="write a control vector for llama.cpp (the default, as LABEL.gguf)")
    add("--lora", type=path, metavar="DIR", help="write a LoRA adapter for vLLM, SGLang, peft and llama.cpp")
    add("--checkpoint", type=path, metavar="DIR", help="write a model folder with the vector folded into a bias")
    parser.add_argument("--share-request", action="store_true", help="include the words that taught a refined vector")
    add_flags(parser, ModelSettings)


def export(args: Namespace) -> None:
    """Write a style vector, or a mix of several, as a control vector, a LoRA adapter or a checkpoint."""
    settings = ModelSettings(**args.given)
    arguments = pair_with_strengths(args.vectors)
    if not arguments:
        raise InputError("Name a style vector's file, or a run with --label.")
    if args.label and all(path.is_file() for path, _ in arguments):
        raise InputError(f"--label chooses among a run's classes, and {arguments[0].path} is one file. Leave it out.")
    adapter_flags = sorted(args.given.keys() - {"model", "revision"})
    if adapter_flags and not args.lora:
        raise InputError(f"{flag_name(adapter_flags[0])} is for fitting an adapter with --lora. Leave it out.")

    vectors = []
    for path, strength in arguments:
        file = _favoured_file(path, args.label, strength) if path.is_dir() else path
        vectors.append(VectorArgument(file, strength))
    folder = args.lora or args.checkpoint
    with raising_on_signal():
        if folder:
            _write_folder(_mix_to_export(vectors, args), settings, folder, is_adapter=bool(args.lora))
        else:
            _write_gguf(vectors, settings, args)


def _mix_to_export(vectors: list[VectorArgument], args: Namespace) -> "Mix":
    mix = replace(read_mix(vectors, args.only_layers), shares_requests=args.share_request)
    for style in mix.styles:
        style.require_added()
    if any(style.answer_only for style in mix.styles):
        log.warning("The strength was chosen with --answer-only. An export steers the prompt too, and may need less.")
    return mix


def _write_folder(mix: "Mix", settings: ModelSettings, folder: Path, *, is_adapter: bool) -> None:
    from jobs.run.model import load_model
    from steering.export.checkpoint import write_checkpoint
    from steering.export.lora import write_adapter
    from steering.model.loading import load_config

    if not settings.model and not mix.combined.model:
        raise InputError("The vector's file names no model. Name the one that it was made for with --model.")
    mix = on_model(mix, settings)
    model = mix.combined.model
    revision = mix.combined.revision
    with atomic_folder(folder) as draft:
        if is_adapter:
            lm = load_model(settings, model, revision, settings.dtype)
            config = load_config(model, revision=revision, trust_remote_code=settings.trust_remote_code)
            check_report = str(write_adapter(mix, lm, config, draft))
        else:
            write_checkpoint(mix, draft)
            check_report = "Its logits were checked."
    parts = " and ".join(f"{style.label} at strength {strength:g}" for style, strength in mix.parts)
    print(printable(f"Wrote {folder}: {model}, steered with {parts}."), check_report, sep="\n")


def _write_gguf(vectors: list[VectorArgument], settings: ModelSettings, args: Namespace) -> None:
    """Write a control vector, and print the llama.cpp command that uses it.

    A single vector is written at strength 1, for llama.cpp to scale. A mix has its strengths in it.
    """
    from steering.export.gguf_files import write_control_vector

    is_mix = len(vectors) > 1
    written_vectors = vectors if is_mix else [VectorArgument(vectors[0].path, 1.0)]
    mix = _mix_to_export(written_vectors, args)
    if settings.model:
        mix = on_model(mix, settings)
    style = mix.combined if is_mix else mix.styles[0]
    strength = 1.0 if is_mix else vectors[0].strength
    if strength is None and style.usable:
        strength = style.strength
    out = args.gguf or Path("+".join(vector.path.stem for vector in vectors) + ".gguf")
    write_control_vector(_with_model_type(style), out, is_named=bool(args.gguf), with_request=args.share_request)

    sources = " and ".join(str(vector.path) for vector in vectors)
    log.info("Wrote %s from %s. Use it with a GGUF of %s:", out, sources, style.model or "its model")
    if strength is None:
        log.warning("This vector was found to have no usable strength, so none is recommended.")
    scaled = f"{out}:STRENGTH" if strength is None else f"{out}:{strength:g}"
    print(shlex.join(["llama-cli", "-m", "MODEL.gguf", "--control-vector-scaled", scaled]))
    if "," in str(out) or ":" in str(out):
        log.warning("llama.cpp splits that argument at commas and colons. Move the file to a path with none.")


def _favoured_file(run: Path, typed_label: str | None, strength: float | None) -> Path:
    """Return the file of the run's best vector for a class."""
    from jobs.run.folder import Run
    from jobs.run.methods import METHODS
    from jobs.run.style_files import style_path
    from jobs.run.styles import improved_styles, read_styles

    improved = improved_styles(Run.open(run))
    styles = read_styles(run)
    label = _stored_label(run, styles, typed_label)

    methods = dict.fromkeys((*METHODS, *styles))
    candidates = [styles[method][label] for method in methods if label in styles.get(method, {})]
    # Any other candidate was left out of the comparison, or made since.
    compared = [style for style in candidates if style.is_compared]
    favoured_method = _favoured_method(run, label)
    favoured = [style for style in compared if style.method == favoured_method]
    if label in improved and not improved[label].is_compared:
        style = improved[label]
        log.warning("The refined vector is taken, though no comparison has measured it. See `stylevec compare`.")
    elif favoured:
        [style] = favoured
    else:
        style = max(compared or candidates, key=lambda style: (style.usable, style.scores.good if style.scores else 0))
        log.warning(
            "No comparison favours a method for these vectors, so `%s` is taken. See `stylevec compare`.", style.method
        )
    if not style.usable and strength is None:
        raise InputError(
            f"The comparison found no vector that helps toward {printable(label)}, so none is exported. To export one "
            "all the same, name its file or give --strength."
        )
    return style_path(run, style.method, label)


def _stored_label(run: Path, styles: Mapping[str, Mapping[str, "StyleVector"]], typed_label: str | None) -> str:
    """Return the run's spelling of a label that was typed in any case. `styles` is by method and label."""
    labels = {}
    for by_label in styles.values():
        for label in by_label:
            labels[label.casefold()] = label
    if not labels:
        raise InputError(f"{run} has no style vectors yet. Finish the run, or use `stylevec aggregate`.")
    folded_label = (typed_label or "").strip().casefold()
    if folded_label not in labels:
        choices = ", ".join(sorted(labels.values()))
        raise InputError(f"Name one of the run's classes with --label: {printable(choices)}.")
    return labels[folded_label]


def _favoured_method(run: Path, label: str) -> str | None:
    """Return the method that the run's comparison favours for adding this style, if there is one."""
    from jobs.compare.comparison import Comparison

    comparison = Comparison.load(run)
    if not comparison or comparison.protocol.mode != "add":
        return None
    for verdict in comparison.verdicts:
        if verdict.label == label:
            return verdict.favoured
    return None


def _with_model_type(style: "StyleVector") -> "StyleVector":
    from steering.model.loading import load_config

    if not style.model:
        return style
    try:
        return replace(style, model_type=load_config(style.model, revision=style.revision).model_type)
    except InputError:
        log.warning("%s is out of reach, so the file's model hint is `unknown`. llama.cpp needs none.", style.model)
        return style
