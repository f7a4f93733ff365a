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
    """A layout says what each column of a table holds. Columns are numbered from 0."""

    texts: Mapping[int, str | None]  # each text column's class, or None if the label column or the source gives it
    label: int | None = None
    prompt: Sequence[int] = ()  # an instruction is followed by its input
    parts: Mapping[str, int] = field(default_factory=dict)  # the other parts of a record's chat
    pair: int | None = None
    role: int | None = None  # in a table with a turn a line
    unread: Sequence[str] = ()  # the names of columns that would matter beside a prompt

    @property
    def columns(self) -> list[int]:
        optional = [column for column in (self.label, self.pair, self.role) if column is not None]
        return sorted({*self.texts, *self.prompt, *self.parts.values(), *optional})

    def add(self, source: Source, place: Place, cells: Cells) -> None:
        """Add a row to `source` for each text in one line of the table."""
        answers = [cells[column] for column in self.texts]
        if self.role is not None and role_in(cells[self.role]) not in (None, ASSISTANT):
            source.skip("a turn that is not the assistant's", place, cell_text(answers[0]))
            return
        parts = {part: cells[column] for part, column in self.parts.items()}
        record = Record(answers, [cells[column] for column in self.prompt], parts, source.unread.add)

        exchanges = {}
        for column in self.texts:
            try:
                text, turns = record.exchange(cells[column])
                exchanges[column] = (text, prompt_of(turns))
            except BadChat as error:
                source.skip(str(error), place, cell_text(cells[column]))

        pair = "" if self.pair is None else cell_text(cells[self.pair])
        if len(exchanges) > 1:
            identity = sorted((normalised(cell_text(text)), prompt) for text, prompt in exchanges.values())
            pair = pair_id(ascii(identity))
        for column, (text, prompt) in exchanges.items():
            label = self.texts[column] if self.label is None else cells[self.label]
            source.add(place, text, label, prompt, pair)
            if prompt:
                source.unread.update(self.unread)


class PromptLayout(Layout):
    """A record's text is its prompt, as `prompt_of` writes it."""

    def add(self, source: Source, place: Place, cells: Cells) -> None:
        parts = {part: cells[column] for part, column in self.parts.items()}
        record = Record([], [cells[column] for column in self.prompt], parts, source.unread.add)
        try:
            source.add(place, prompt_of(record.turns_to_answer()))
        except BadChat as error:
            source.skip(str(error), place, cell_text(cells[self.prompt[0]]))
