"""What a run tells its user: counts by class, warnings, and the command to try next."""

import logging
import shlex
from collections.abc import Mapping
from typing import TYPE_CHECKING

from jobs.cli.console import duration, table
from jobs.run.folder import Run
from jobs.run.tally import Tally, recording_tally, training_tally
from jobs.wording import printable

if TYPE_CHECKING:
    from jobs.run.styles import Styles

log = logging.getLogger(__name__)

UNEVEN_YIELD = 0.15
EXAMPLE_PROMPT = "Write a short review of the cafe on the corner."


def counts_text(training: Tally | None, recording: Tally | None) -> str:
    lines = []
    if training:
        rows = [(label, c.kept, c.done, c.total) for label, c in [*training.classes.items(), ("all", training)]]
        lines += [table([("class", "kept", "done", "total"), *rows]), "", _pace("Trained", training)]
    if recording:
        lines.append(_pace("Recorded", recording))
    return "\n".join(lines)


def print_summary(run: Run, styles: "Styles", max_loss: float | None = None, path: str | None = None) -> None:
    """`path` is the way that this process took through the model, if it ran one."""
    from jobs.run.styles import style_path  # `status` uses this module too, and must not wait for torch

    manifest = run.manifest
    max_loss = max_loss or manifest.max_loss
    training = training_tally(run, max_loss) if manifest.max_loss else None
    print(counts_text(training, recording_tally(run) if manifest.pooling else None))
    if path:
        print(f"The model ran on {path}.")

    found = [style for by_label in styles.values() for style in by_label.values()]
    if found:
        rows = [
            (
                f"{style.method}/{style_path(run.path, style.method, style.label).name}",
                int(style.metadata["count"]),
                f"{float(style.metadata['residual_share']):.1%}",
                "" if style.metadata["complete"] == "true" else "(unfinished run)",
            )
            for style in found
        ]
        print(f"\nStyle vectors in {run.path / 'styles'}")
        print(table([("file", "sentences", "share of the residual", ""), *rows]))
        style = found[0] if "trained" not in styles or not styles["trained"] else [*styles["trained"].values()][-1]
        file, strength = style_path(run.path, style.method, style.label), "2" if style.method == "trained" else "1"
        command = ["stylevec", "generate", EXAMPLE_PROMPT, "--vector", str(file), "--strength", strength]
        print(f"\nTry next:\n  {shlex.join(command)}", flush=True)
    if training and max_loss:
        _warn_of_yield(run, training, max_loss)
    if any(style.metadata["complete"] != "true" for style in found):
        log.warning("Some vectors are of an unfinished run. `stylevec train` and `stylevec activations` resume it.")


def warn_of_skipped(run: Run) -> None:
    if skipped := run.skipped:
        examples: list[Mapping[str, str]] = skipped.slice(0, 3).to_pylist()
        shown = "".join(f"\n  {row['tokens']} tokens: {printable(row['text'][:60])}..." for row in examples)
        log.warning(
            "Skipped %d sentences that are empty to the tokenizer or longer than %d tokens. "
            "--split-sentences breaks long texts up.%s",
            len(skipped),
            run.manifest.max_sentence_tokens,
            shown,
        )


def _pace(verb: str, tally: Tally) -> str:
    text = f"{verb} {tally.done:,} of {tally.total:,} sentences"
    if tally.rate:
        text += f" in {duration(tally.seconds)}, {tally.rate:.1f} a second"
    if not tally.complete:
        text += "; unfinished" + (f", about {duration(tally.seconds_left)} left" if tally.seconds_left else "")
    return text + "."


def _warn_of_yield(run: Run, tally: Tally, max_loss: float) -> None:
    if tally.non_finite:
        log.warning("%d sentences turned non-finite and enter no mean. Try --dtype bf16 or fp32.", tally.non_finite)
    cure = (
        f"Train again with --max-steps above {run.manifest.max_steps}, loosen the filter with `stylevec aggregate "
        f"{shlex.quote(str(run.path))} --max-loss {2 * max_loss:g}`, or start a run with shorter sentences "
        "(--max-chars) or earlier --layers."
    )
    yields = {printable(label): c.kept / max(c.done, c.kept) for label, c in tally.classes.items() if c.done}
    if empty := [label for label, share in yields.items() if not share]:
        rest = " The one class left has none to be set against." if len(yields) - len(empty) == 1 else ""
        log.warning(
            "Nothing was kept of %s, so there is no trained vector for that.%s %s", ", ".join(empty), rest, cure
        )
    elif yields and max(yields.values()) - min(yields.values()) > UNEVEN_YIELD:
        low, high = min(yields, key=yields.__getitem__), max(yields, key=yields.__getitem__)
        uneven = f"{yields[high]:.0%} of {high} but {yields[low]:.0%} of {low}"
        log.warning("The yields differ: %s was kept, so the vectors may carry ease as well as style. %s", uneven, cure)
    for label in set(run.corpus["label"].unique().to_pylist()) - tally.classes.keys():
        log.warning(
            "No sentence of %s is in the run, so it has no vector. Raise --limit or --max-chars.", printable(label)
        )
