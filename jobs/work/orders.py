"""What a command asks of refining and of comparing. A flag that it leaves out takes the value that the run has."""

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from jobs.run import manifest
from jobs.run.files import short_digest
from jobs.run.folder import Run, folded, known_classes, named_classes
from jobs.run.ledger import WHOLE, Asked, Ledger
from jobs.run.model import require_present
from jobs.run.style_files import style_files
from jobs.run.units import COMPARING, REFINING
from jobs.settings import CompareSettings, ComparisonSettings, DeviceSettings, RefineSettings, RunSettings, Settings
from jobs.settings.base import flag_name
from jobs.settings.groups import ANSWER_TOKENS, BASELINES, DEFAULT_JUDGES, VECTORS
from steering.errors import InputError
from steering.evaluation import EMBEDDING_MODEL
from steering.model.chat import source_of
from steering.model.fingerprint import model_fingerprint
from steering.model.loading import explaining_load_errors, load_tokenizer

COMPARISON_VERSION = 1  # goes up with any change to the bundled prompts or to the verdict

SHARED_FLAGS = ("ask", "system", "prompt_template", "embedding_model")
REFINING_FLAGS = (*SHARED_FLAGS, "teacher", "from_", "prompts")
COMPARISON_FLAGS = tuple(name for name in ComparisonSettings.flags() if name not in (*DeviceSettings.flags(), "reset"))
FILE_FLAGS = {"prompts", "facts", "pairs", "against", "vector", "prompt_template"}
MODEL_FLAGS = {"embedding_model", "judge"}
FLAGS_BY_CLASS = {"ask", "contrast", "judge_labels"}
DEFAULTS = {
    "teacher": "both",
    "mode": "add",
    "from_": "trained",
    "embedding_model": EMBEDDING_MODEL,
    "max_new_tokens": str(ANSWER_TOKENS),
    "judge": list(DEFAULT_JUDGES),
}
METHODS_OF_RUN = "methods_of_run"  # `run` reads --methods as what to make, and `compare` as what to compare

Flags = dict[str, Any]


@dataclass(frozen=True)
class Orders:
    refining: dict[str, Asked] = field(default_factory=dict)  # by label
    comparing: Asked | None = None
    comparison: CompareSettings | None = None  # the same, as settings

    @property
    def labels_to_refine(self) -> list[str]:
        return [label for label, asked in self.refining.items() if asked.is_wanted]

    @property
    def records(self) -> list[Asked]:
        records = list(self.refining.values())
        if self.comparing:
            records.append(self.comparing)
        return records


def with_stored_methods(command: RunSettings) -> RunSettings:
    """--methods also says which sentence stages to run, so it is needed before the run is extended."""
    if command.methods or command.reset or not (command.out / manifest.NAME).exists():
        return command
    asked = Ledger.read(Run.open(command.out), COMPARING).asked.get(WHOLE)
    return replace(command, methods=asked.flags.get(METHODS_OF_RUN)) if asked else command


def orders_for(run: Run, command: Settings) -> Orders:
    """Check the command against the run's classes. It loads no weights."""
    if isinstance(command, RefineSettings):
        return Orders(refining=_refining_of_refine(run, command))
    if not isinstance(command, RunSettings | CompareSettings):
        return Orders()
    from jobs.compare.protocol import check_files, checked_protocol  # scikit-learn takes seconds to import

    flags = _comparison_flags(run, command)
    compared = {name: value for name, value in flags.items() if name != METHODS_OF_RUN}
    comparison = CompareSettings.of({"run": run.path, **compared, **_device_flags(command)})
    check_files(comparison)
    toward = checked_protocol(run, comparison).toward
    template = _chat_template(run, command)
    settings = _by_content(compared) | {"version": COMPARISON_VERSION, "chat_template": short_digest(template)}
    orders = Orders({}, Asked(COMPARING, WHOLE, flags, settings), comparison)
    if isinstance(command, CompareSettings):
        return orders
    if command.zero3:  # a sharded model neither refines nor compares
        return Orders()
    return replace(orders, refining=_refining_of_run(run, command, toward, is_chat_model=bool(template)))


def refining_settings(run: Run, asked: Asked) -> RefineSettings:
    return RefineSettings.of({"out": run.path, **asked.flags})


def _refining_of_refine(run: Run, command: RefineSettings) -> dict[str, Asked]:
    known = known_classes(run)
    labels = named_classes("--label", list(command.label), known)
    labels = labels or [label for label in known.values() if label != run.neutral]
    return _refining(run, command, _given(command, REFINING_FLAGS), labels)


def _refining_of_run(run: Run, command: RunSettings, labels: list[str], *, is_chat_model: bool) -> dict[str, Asked]:
    stored = Ledger.read(run, REFINING).asked
    earlier = {} if command.reset else stored
    orders = _refining(run, command, _given(command, (*SHARED_FLAGS, "teacher")), labels)
    # A class that --toward leaves out keeps its flags. The run is not finished without it, unless refining is off.
    known = known_classes(run).values()
    for label, asked in stored.items():
        if asked.is_wanted and label in known:
            orders.setdefault(label, asked)

    def is_wanted(label: str) -> bool:
        if command.no_refine:
            return False
        if command.refine or command.teacher:
            return True
        if command.methods and "refined" not in command.methods:
            return False
        if label in earlier and not command.methods:
            return earlier[label].is_wanted
        return is_chat_model or bool(command.methods)

    return {label: replace(asked, is_wanted=is_wanted(label)) for label, asked in orders.items()}


def _refining(run: Run, command: RunSettings | RefineSettings, given: Flags, labels: list[str]) -> dict[str, Asked]:
    """Return each class's order. A class keeps its stored flags, and a new class takes those of the first."""
    from jobs.compare.protocol import parse_class_values

    known = known_classes(run)
    earlier = {} if command.reset else Ledger.read(run, REFINING).asked
    usual = _without_requests(next(iter(earlier.values())).flags) if earlier else {}
    requests = dict(parse_class_values("--ask", command.ask, known, labels))
    orders = {}
    for label in labels:
        stored = earlier[label].flags if label in earlier else usual
        flags = _merged(stored, _without_requests(given))
        if label in requests:
            flags["ask"] = [f"{label}= {requests[label]}"]  # with the space, a text that begins with @ names no file
        orders[label] = Asked(REFINING, label, flags, _by_content(flags))
    return orders


def _comparison_flags(run: Run, command: RunSettings | CompareSettings) -> Flags:
    """Return the flags of the comparison. A run's first one takes the prompt flags that refining had."""
    stored: Flags = {}
    if not command.reset:
        earlier = Ledger.read(run, COMPARING).asked.get(WHOLE)
        if earlier:
            stored = earlier.flags
        else:
            for asked in Ledger.read(run, REFINING).asked.values():
                stored = _merged(stored, {name: asked.flags[name] for name in SHARED_FLAGS if name in asked.flags})
    if isinstance(command, CompareSettings):
        return _merged(stored, _given(command, (*COMPARISON_FLAGS, "classes")))

    flags = _merged(stored, _given(command, COMPARISON_FLAGS))
    flags.pop("methods", None)
    if command.methods:
        flags[METHODS_OF_RUN] = ",".join(command.methods)
    if not all(map(command.wants_compared, BASELINES)):
        flags["methods"] = ",".join(filter(command.wants_compared, (*VECTORS, *BASELINES)))
    return flags


def _given(command: Settings, names: Iterable[str]) -> Flags:
    """Return those of the flags that the command has, as JSON, with each file by its whole path."""
    given = command.as_typed()
    flags = {name: given[name] for name in names if name in given}
    for name in flags.keys() & FILE_FLAGS:
        words = [_with_whole_path(name, word) for word in _words(flags[name])]
        flags[name] = words if isinstance(flags[name], list) else words[0]
    return flags


def _merged(stored: Flags, given: Flags) -> Flags:
    for name in (stored.keys() - given.keys()) & FILE_FLAGS:
        for word in _words(stored[name]):
            path = _split(name, word)[1]
            if Path(path).is_absolute() and not Path(path).exists():
                raise InputError(
                    f"The run has {flag_name(name)} {path}, which is gone. Give the flag again, or give --reset."
                )
    merged = stored | given
    for name in stored.keys() & given.keys() & FLAGS_BY_CLASS:
        named = {_class_of(word) for word in given[name]}
        merged[name] = [word for word in stored[name] if _class_of(word) not in named] + given[name]
    return merged


def _by_content(flags: Flags) -> Flags:
    """Return what decides a result: the flags that are not at their defaults, with a digest for each file."""
    settings = {name: value for name, value in flags.items() if value != DEFAULTS.get(name)}
    for name in settings.keys() & (FILE_FLAGS | MODEL_FLAGS):
        parts = [_split(name, word) for word in _words(settings[name])]
        settings[name] = [prefix + _content_of(path) for prefix, path in parts]
    for name in settings.keys() & FLAGS_BY_CLASS:
        settings[name] = sorted(f"{_class_of(word)}={word.partition('=')[2].strip()}" for word in settings[name])
    return settings


def _content_of(name: str) -> str:
    """A file's own name counts too, since it names a kind of prompt or a method."""
    path = Path(name)
    if not path.is_absolute():  # a word such as `alpaca`, or a name on the hub
        return name
    if (path / manifest.NAME).exists():
        return short_digest([path.name, *(file.digest for file in style_files(path))])
    if (path / "config.json").exists():
        return model_fingerprint(name) or name
    files = sorted(path.iterdir()) if path.is_dir() else [path]
    return short_digest(
        [(file.name, hashlib.sha256(file.read_bytes()).hexdigest()) for file in files if file.is_file()]
    )


def _split(flag: str, word: str) -> tuple[str, str]:
    """Return what comes before the path in one of a flag's words, and the path."""
    if flag == "judge" and word.startswith("chat:"):
        return "chat:", word.removeprefix("chat:")
    if flag != "vector":
        return "", word
    # Both the label and the path may hold an equals sign.
    splits = [(word[: at + 1], word[at + 1 :].strip()) for at, char in enumerate(word) if char == "="]
    return next((split for split in splits if Path(split[1]).expanduser().is_file()), splits[-1])


def _with_whole_path(flag: str, word: str) -> str:
    prefix, path = _split(flag, word)
    is_built_in = flag == "prompt_template" and word in ("alpaca", "none")
    file = Path(path).expanduser()
    return word if is_built_in or not file.exists() else f"{prefix}{file.absolute()}"


def _words(value: str | list[str]) -> list[str]:
    return value if isinstance(value, list) else [value]


def _class_of(assignment: str) -> str:
    return folded(assignment.partition("=")[0])


def _without_requests(flags: Mapping[str, Any]) -> Flags:
    return {name: value for name, value in flags.items() if name != "ask"}


def _device_flags(command: DeviceSettings) -> Flags:
    return {name: getattr(command, name) for name in DeviceSettings.flags()}


def _chat_template(run: Run, command: DeviceSettings) -> str:
    model = run.manifest.model
    revision = run.manifest.revision
    require_present(run.manifest)
    with explaining_load_errors(model, revision):
        return source_of(load_tokenizer(model, revision=revision, trust_remote_code=command.trust_remote_code))
