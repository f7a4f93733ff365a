"""How a table's cells make rows: one text with its label, or a text for each class, and perhaps a prompt."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from jobs.corpus.chats import ASSISTANT, BadChat, normalised, prompt_of, role_in
from jobs.corpus.corpus import pair_id
from jobs.corpus.records import Record
from jobs.corpus.source import Place, Source, cell_text

Cells = Sequence[object] | Mapping[int, object]  # by column


@dataclass(frozen=True)
class Layout:
    """Columns are numbered from 0."""

    texts: Mapping[int, str | None]  # each with its class, unless the label's column or the source gives that
    label: int | None = None
    prompt: Sequence[int] = ()  # an instruction is followed by its input
    parts: Mapping[str, int] = field(default_factory=dict)  # the other parts of a record's chat
    pair: int | None = None
    role: int | None = None  # in a table with a turn a line
    unread: Sequence[str] = ()  # the names of columns that would matter beside a prompt

    @property
    def columns(self) -> list[int]:
        single = (column for column in (self.label, self.pair, self.role) if column is not None)
        return sorted({*self.texts, *self.prompt, *self.parts.values(), *single})

    def add(self, source: Source, place: Place, cells: Cells) -> None:
        if self.role is not None and role_in(cells[self.role]) not in (None, ASSISTANT):
            source.skip("a turn that is not the assistant's", place, cell_text(cells[next(iter(self.texts))]))
            return
        parts = {part: cells[column] for part, column in self.parts.items()}
        record = Record([cells[c] for c in self.texts], [cells[c] for c in self.prompt], parts, source.unread.add)
        found = {}
        for column in self.texts:
            try:
                text, turns = record.exchange(cells[column])
                found[column] = text, prompt_of(turns)
            except BadChat as fault:
                source.skip(str(fault), place, cell_text(cells[column]))
        pair = "" if self.pair is None else cell_text(cells[self.pair])
        if len(found) > 1:
            pair = pair_id(ascii(sorted((normalised(cell_text(text)), prompt) for text, prompt in found.values())))
        for column, (text, prompt) in found.items():
            source.add(place, text, self.texts[column] if self.label is None else cells[self.label], prompt, pair)
            source.unread.update(self.unread if prompt else ())


class PromptLayout(Layout):
    """A record's text is its prompt, as `prompt_of` writes it."""

    def add(self, source: Source, place: Place, cells: Cells) -> None:
        parts = {part: cells[column] for part, column in self.parts.items()}
        record = Record([], [cells[column] for column in self.prompt], parts, source.unread.add)
        try:
            source.add(place, prompt_of(record.turns_to_answer()))
        except BadChat as fault:
            source.skip(str(fault), place, cell_text(cells[self.prompt[0]]))
