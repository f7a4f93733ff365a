"""What a run has to teach each of its styles with: replies, a request, or a corpus with no prompts."""

from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

import pyarrow.compute as pc

from jobs.compare.protocol import parse_class_values, requests_for
from jobs.corpus.chats import messages_of
from jobs.run.folder import Run, known_classes
from jobs.settings import TeacherSettings
from jobs.wording import printable
from steering.errors import InputError
from steering.evaluation.prompt_sets import distinct_shuffled, prompt_key
from steering.model.prompts import Prompt
from trainer.refining.material import Exchange, reserved_keys
from trainer.refining.teachers import CORPUS, REQUEST

LONGEST_PROMPT = 300  # characters, for the prompts of the corpus that teachers answer
REPLIES_READ = 256  # for each class. Refining takes those of them that fit
MOST_RIVALS = 7  # the other classes that a reward's judge learns, since its memory grows with their square


class Teaching(NamedTuple):
    replies: Sequence[Exchange] = ()
    request: str = ""
    steers: bool = False  # whether the run's vector steers the teachers, and a judge of the corpus picks answers


def teaching_for(run: Run, settings: TeacherSettings, label: str, compared: Iterable[Prompt] = ()) -> Teaching:
    """Return what teaches this class.

    `compared` has the prompts and questions of a comparison that is to follow. Replies to them are left out.
    """
    known = known_classes(run)
    request = requests_for(settings, known, [label], run.manifest.descriptions)[label]
    if settings.teacher == REQUEST:
        if not request:
            raise InputError(printable(f"There are no words for the style of {label}. Give --ask CLASS=TEXT."))
        return Teaching(request=request)
    if settings.teacher == CORPUS:
        request = ""

    replies = _replies(run, label, reserved_keys(compared))
    if replies:
        # Replies say more than a class's name, so only the user's own words go with them.
        is_asked = bool(parse_class_values("--ask", settings.ask, known, [label]))
        return Teaching(replies, request if is_asked else "")
    if request and label in (run.manifest.descriptions or {}):
        return Teaching(request=request)  # its rows only show what the model makes of those words
    return Teaching(request=request, steers=True)


def corpus_prompts(run: Run) -> list[str]:
    """Return the short prompts of the training rows. The comparison never tests on them."""
    if not run.has("prompt") or run.manifest.descriptions:
        return []
    prompts = run.selection["prompt"].unique().to_pylist()
    return [prompt for prompt in prompts if 0 < len(prompt) < LONGEST_PROMPT and messages_of(prompt) == prompt]


def judged_sentences(run: Run, label: str) -> list[tuple[str, str]]:
    """Return the texts and labels on which the judge of this class's answers is fitted."""
    other_labels = set(run.refining_rows["label"].unique().to_pylist()) - {label}
    rivals = distinct_shuffled(other_labels)[:MOST_RIVALS]
    rows = run.refining_rows.filter(pc.field("label").isin([label, *rivals]))
    if run.manifest.neutral_rows:  # only rows that pass --max-chars are reworded, so the others differ in length
        rows = rows.filter(pc.field("id").isin(run.available["id"].combine_chunks()))
    return list(zip(rows["text"].to_pylist(), rows["label"].to_pylist(), strict=True))


def _replies(run: Run, label: str, reserved: Collection[str]) -> list[Exchange]:
    """Return the user's replies of this class, or none unless most of its rows have a prompt."""
    if not run.has("prompt"):
        return []
    rows = run.used_rows.filter(pc.field("label") == label)
    if run.has("model_written"):
        rows = rows.filter(~pc.field("model_written"))
    with_prompt = rows.filter(pc.field("prompt") != "")
    if 2 * len(with_prompt) <= len(rows):
        return []
    replies = [Exchange(messages_of(row["prompt"]), row["text"]) for row in with_prompt[:REPLIES_READ].to_pylist()]
    return [reply for reply in replies if prompt_key(reply.prompt) not in reserved]
