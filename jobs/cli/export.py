"""`export`: a style vector for use outside stylevec."""

import logging
import shlex
from argparse import ArgumentParser, Namespace
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from jobs.cli.flags import add_flags, flag_type
from jobs.cli.vectors import Given, InOrder, add_vector_flags, on_model, paired, read_mix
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
    settings, given = ModelSettings(**args.given), paired(args.vectors)
    if not given:
        raise InputError("Name a style vector's file, or a run with --label.")
    if args.label and all(path.is_file() for path, _ in given):
        raise InputError(f"--label chooses among a run's classes, and {given[0][0]} is one file. Leave it out.")
    if not args.lora and (unused := sorted(args.given.keys() - {"model", "revision"})):
        raise InputError(f"{flag_name(unused[0])} is for fitting an adapter with --lora. Leave it out.")
    given = [(_favoured(path, args.label, strength) if path.is_dir() else path, strength) for path, strength in given]
    with raising_on_signal():
        if args.lora or args.checkpoint:
            _write_folder(_exported(given, args), settings, args.lora or args.checkpoint, is_adapter=bool(args.lora))
        else:
            _write_gguf(given, settings, args)


def _exported(given: Given, args: Namespace) -> "Mix":
    mix = replace(read_mix(given, args.only_layers), shares_requests=args.share_request)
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

    if not settings.model and not mix.whole.model:
        raise InputError("The vector's file names no model. Name the one that it was made for with --model.")
    mix = on_model(mix, settings)
    model, revision = mix.whole.model, mix.whole.revision
    with atomic_folder(folder) as draft:
        if is_adapter:
            lm = load_model(settings, model, revision, settings.dtype)
            config = load_config(model, revision=revision, trust_remote_code=settings.trust_remote_code)
            checked = str(write_adapter(mix, lm, config, draft))
        else:
            write_checkpoint(mix, draft)
            checked = "Its logits were checked."
    parts = " and ".join(f"{style.label} at strength {strength:g}" for style, strength in mix.parts)
    print(printable(f"Wrote {folder}: {model}, steered with {parts}."), checked, sep="\n")


def _write_gguf(given: Given, settings: ModelSettings, args: Namespace) -> None:
    """One vector is written at strength 1, for llama.cpp to scale. A mix has its strengths in it."""
    from steering.export.gguf_files import write_control_vector

    is_mix = len(given) > 1
    mix = _exported(given if is_mix else [(given[0][0], 1.0)], args)
    mix = on_model(mix, settings) if settings.model else mix
    style, strength = (mix.whole, 1.0) if is_mix else (mix.styles[0], given[0][1])
    strength = style.strength if strength is None and style.usable else strength
    out = args.gguf or Path("+".join(path.stem for path, _ in given) + ".gguf")
    write_control_vector(_with_model_type(style), out, is_named=bool(args.gguf), with_request=args.share_request)

    sources = " and ".join(str(path) for path, _ in given)
    log.info("Wrote %s from %s. Use it with a GGUF of %s:", out, sources, style.model or "its model")
    if strength is None:
        log.warning("This vector was found to have no usable strength, so none is recommended.")
    scaled = f"{out}:STRENGTH" if strength is None else f"{out}:{strength:g}"
    print(shlex.join(["llama-cli", "-m", "MODEL.gguf", "--control-vector-scaled", scaled]))
    if {",", ":"} & set(str(out)):
        log.warning("llama.cpp splits that argument at commas and colons. Move the file to a path with none.")


def _favoured(run: Path, label: str | None, strength: float | None) -> Path:
    from jobs.compare.comparison import Comparison
    from jobs.run.folder import Run
    from jobs.run.methods import METHODS
    from jobs.run.style_files import style_path
    from jobs.run.styles import improved_styles, read_styles

    improved, styles = improved_styles(Run.open(run)), read_styles(run)
    labels = {name.casefold(): name for by_label in styles.values() for name in by_label}
    if not labels:
        raise InputError(f"{run} has no style vectors yet. Finish the run, or use `stylevec aggregate`.")
    if (own := labels.get((label or "").strip().casefold())) is None:
        raise InputError(
            f"Name one of the run's classes with --label: {printable(', '.join(sorted(labels.values())))}."
        )

    found = [styles[method][own] for method in dict.fromkeys((*METHODS, *styles)) if own in styles.get(method, {})]
    compared = [style for style in found if style.is_compared]  # any other was left out, or made since
    comparison = Comparison.load(run)
    verdicts = comparison.verdicts if comparison and comparison.protocol.mode == "add" else []
    favoured = next((verdict.favoured for verdict in verdicts if verdict.label == own), None)
    if own in improved and not (style := improved[own]).is_compared:
        log.warning("The refined vector is taken, though no comparison has measured it. See `stylevec compare`.")
    elif measured := [style for style in compared if style.method == favoured]:
        [style] = measured
    else:
        style = max(compared or found, key=lambda style: (style.usable, style.scores.good if style.scores else 0))
        log.warning(
            "No comparison favours a method for these vectors, so `%s` is taken. See `stylevec compare`.", style.method
        )
    if not style.usable and strength is None:
        raise InputError(
            f"The comparison found no vector that helps toward {printable(own)}, so none is exported. To export one "
            "all the same, name its file or give --strength."
        )
    return style_path(run, style.method, own)


def _with_model_type(style: "StyleVector") -> "StyleVector":
    from steering.model.loading import load_config

    if not style.model:
        return style
    try:
        return replace(style, model_type=load_config(style.model, revision=style.revision).model_type)
    except InputError:
        log.warning("%s is out of reach, so the file's model hint is `unknown`. llama.cpp needs none.", style.model)
        return style
