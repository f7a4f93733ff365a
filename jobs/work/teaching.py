"""What a run has to teach each of its styles with: replies, a request, or a corpus with no prompts."""

from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

import pyarrow.compute as pc

from jobs.compare.protocol import by_label, requests_for
from jobs.corpus.chats import messages_of
from jobs.run.folder import Run, known_classes
from jobs.settings import TeacherSettings
from jobs.wording import listed, printable
from steering.errors import InputError
from steering.evaluation.prompt_sets import prompt_key
from steering.model.prompts import Prompt
from trainer.refining.material import Exchange, reserved_keys
from trainer.refining.teachers import CORPUS, REQUEST

LONGEST_PROMPT = 300  # characters, of those of the corpus that teachers answer
REPLIES_READ = 256  # of a class, from which refining takes those that fit


class Teaching(NamedTuple):
    replies: Sequence[Exchange] = ()
    request: str = ""
    steers: bool = False  # whether the run's vector steers teachers, among whose answers the corpus chooses


def teachings(
    run: Run, settings: TeacherSettings, labels: Sequence[str], compared: Iterable[Prompt] = ()
) -> dict[str, Teaching]:
    """`compared` has the prompts and questions of a comparison that is to follow."""
    known = known_classes(run)
    requests = requests_for(settings, known, labels, run.manifest.descriptions)
    if settings.teacher == REQUEST:
        if wordless := [label for label in labels if not requests[label]]:
            fault = f"There are no words for the style of {listed(wordless)}. Give --ask CLASS=TEXT."
            raise InputError(printable(fault))
        return {label: Teaching(request=requests[label]) for label in labels}

    asked = dict(by_label("--ask", settings.ask, known, labels))
    takes_requests = settings.teacher != CORPUS
    reserved = reserved_keys(compared)

    def teaching(label: str) -> Teaching:
        if replies := _replies(run, label, reserved):
            # Replies say more than a class's name, so only the user's own words go with them.
            return Teaching(replies, request=asked.get(label, "") if takes_requests else "")
        if takes_requests and label in (run.manifest.descriptions or {}):
            return Teaching(request=requests[label])  # its rows only show what the model makes of those words
        return Teaching(request=requests[label] if takes_requests else "", steers=True)

    return {label: teaching(label) for label in labels}


def corpus_prompts(run: Run) -> list[str]:
    """Return the short prompts of the run's own rows, which no comparison holds out."""
    if not run.has("prompt") or run.manifest.descriptions:
        return []
    prompts = run.selection["prompt"].unique().to_pylist()
    return [prompt for prompt in prompts if 0 < len(prompt) < LONGEST_PROMPT and messages_of(prompt) == prompt]


def judged_sentences(run: Run) -> list[tuple[str, str]]:
    """Return the texts and labels on which refining's judge is fitted."""
    rows = run.refining_rows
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
    answered = rows.filter(pc.field("prompt") != "")
    if 2 * len(answered) <= len(rows):
        return []
    replies = [Exchange(messages_of(row["prompt"]), row["text"]) for row in answered[:REPLIES_READ].to_pylist()]
    return [reply for reply in replies if prompt_key(reply.prompt) not in reserved]
