"""What a class's name says of its style, and the request that is made from it."""

import re

# Names of columns and classes that say nothing of a style.
EMPTY_NAMES = set(
    """label class category group type style text answer response output option chosen rejected preferred matching
    original source target other true false yes not non""".split()  # noqa: SIM905
)


def is_meaningful_name(label: str) -> bool:
    """Return whether a model could tell from a class's name what it is. It cannot for 1, b or LABEL_0."""
    words = re.findall(r"[^\W\d_]+", label.casefold())
    return any(word not in EMPTY_NAMES and (len(word) > 2 or not word.isascii()) for word in words)


def default_request(label: str) -> str:
    return f"Make the style and tone of your answer clearly {label}." if is_meaningful_name(label) else ""
