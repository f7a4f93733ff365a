"""What a run's owner should know of the sentences that were skipped or not kept."""

import logging
import shlex

from jobs.run.folder import Run
from jobs.run.tally import tally
from jobs.settings import Stage
from jobs.wording import printable

log = logging.getLogger(__name__)

UNEVEN_YIELD = 0.15


def warn_of_skipped(run: Run) -> None:
    if skipped := run.skipped:
        examples = skipped.slice(0, 3).to_pylist()
        context = run.manifest.context_tokens if run.has("prompt_tokens") else None
        log.warning(
            "Skipped %d sentences that are empty to the tokenizer or longer than %d tokens%s. "
            "--split-sentences breaks long texts up.%s",
            len(skipped),
            run.manifest.max_sentence_tokens,
            f", or that with their prompt pass the {context} that the model reads" if context else "",
            "".join(f"\n  {row['tokens']} tokens: {printable(row['text'][:60])}..." for row in examples),
        )


def warn_of_yield(run: Run) -> None:
    if not (loss_filter := run.manifest.loss_filter):
        return
    counts = tally(run, Stage.TRAINING)
    if counts.non_finite:
        log.warning("%d sentences turned non-finite and enter no mean. Try --dtype bf16 or fp32.", counts.non_finite)
    cure = (
        f"Train again with --max-steps above {run.manifest.max_steps}, loosen the filter with `stylevec aggregate "
        f"{shlex.quote(str(run.path))} --max-loss {2 * loss_filter:g}`, or start a run with shorter sentences "
        "(--max-chars) or earlier --layers."
    )
    yields = {printable(label): c.kept / max(c.done, c.kept) for label, c in counts.classes.items() if c.done}
    if empty := [label for label, share in yields.items() if not share]:
        rest = " The remaining class has no other to be compared with." if len(yields) - len(empty) == 1 else ""
        log.warning("Nothing was kept of %s, so it has no trained vector.%s %s", ", ".join(empty), rest, cure)
    elif yields and max(yields.values()) - min(yields.values()) > UNEVEN_YIELD:
        low, high = min(yields, key=yields.__getitem__), max(yields, key=yields.__getitem__)
        uneven = f"{yields[high]:.0%} of {high} but {yields[low]:.0%} of {low}"
        log.warning("The yields differ: %s was kept, so the vectors may carry ease as well as style. %s", uneven, cure)
    for label in set(run.corpus["label"].unique().to_pylist()) - counts.classes.keys():
        log.warning(
            "No sentence of %s is in the run, so it has no vector. Raise --limit or --max-chars.", printable(label)
        )
