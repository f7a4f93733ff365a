"""What may stand on a page that is made for others: the flags whose values are shown, and paths by their last name.

`SHARED_FACTS` in `steering/style.py` is the same for a vector's file.
"""

import re
from collections.abc import Iterable
from pathlib import PurePath

WITHHELD = "TEXT"  # stands for a value that is not shown

# Any flag that is in neither list has its value withheld.
SHOWN_FLAGS = {
    *("text_column", "label_column", "prompt_column", "class_columns", "separator", "classes", "encoding", "subset"),
    *("split", "limit", "max_chars", "seed", "hold_out", "device", "device_map", "revision", "dtype", "workers"),
    *("track", "layers", "recipe", "batch_tokens", "max_loss", "max_steps", "pooling", "activation_limit", "teacher"),
    *("label", "from", "strengths", "max_new_tokens", "judge_labels", "toward", "methods", "mode"),
}
PATH_FLAGS = {
    *("data", "run", "out", "model", "embedding_model", "judge", "prompts", "facts", "pairs", "against", "vector"),
    *("prompt_template", "examples"),
}
BY_CLASS = ("ask", "describe", "contrast")  # the class is shown, and its text withheld

_HUB_NAME = re.compile(r"hf:.*|\w[\w.-]*/\w[\w.-]*")
_PATH = re.compile(r"(?<![\w./-])(?:~|\.\.)?/(?:[^\s/]+/)+(?=[^\s/])")


def shared_value(flag: str, word: str) -> str:
    """Return one word of a flag's value, as others may see it. `flag` is the setting's name."""
    if flag in SHOWN_FLAGS:
        return word
    if flag in PATH_FLAGS:
        is_model = flag in ("model", "embedding_model", "judge")
        if is_model and _HUB_NAME.fullmatch(word.removeprefix("chat:")):
            return word
        return shared_path(word)
    return f"{word.partition('=')[0]}={WITHHELD}" if flag in BY_CLASS else WITHHELD


def shared_path(word: str, names: int = 1) -> str:
    """Return PATH, LABEL=PATH or KIND:PATH with only the last names of the path."""
    match = re.fullmatch(r"([^/]*[=:])?(.*/.*)", word, re.DOTALL)
    if not match or word.startswith("hf:") or (match[1] or "").endswith("=hf:"):
        return word
    parts = [part for part in PurePath(match[2]).parts if part not in ("/", "..", "~")]
    return (match[1] or "") + "/".join([".", *parts[-names:]])


def shared_message(message: str, paths: Iterable[str] = ()) -> str:
    """Return an error's message without folders. Only one of the known `paths` may have a space in it."""
    for path in sorted(paths, key=len, reverse=True):
        message = message.replace(path, shared_path(path))
    return _PATH.sub("./", message)
