"""What a user can say about how to read a corpus."""

from dataclasses import asdict, dataclass


@dataclass(frozen=True)
class Options:
    """Each field is the flag of the same name. None leaves the choice to the reader."""

    text_column: str | None = None
    label_column: str | None = None
    classes: str | None = None
    split_sentences: bool | None = None
    encoding: str | None = None
    subset: str | None = None
    split: str | None = None

    def given(self) -> list[tuple[str, object]]:
        """Each flag as it is typed, such as `--text-column`, with its value."""
        return [(f"--{name.replace('_', '-')}", value) for name, value in asdict(self).items() if value is not None]
