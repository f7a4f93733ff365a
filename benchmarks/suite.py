"""The suite's styles: what a user would have of each, and how an answer is known to be in it."""

import csv
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

import pandas as pd

from steering.evaluation.judges import COMBINED
from steering.evaluation.prompt_sets import distinct_shuffled

Rule = Callable[[str], bool]

SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
FRENCH_WORDS = r"le|la|les|un|une|des|du|de|et|est|dans|pour|que|qui|je|vous|il|elle|pas|sur|avec|au|ce|en"
PIRATE_WORDS = r"a+r+g*h*|ahoy|avast|aye|ye|yer|mateys?|hearties|hearty|landlubbers?|scallywags?|timbers"

# These are three of AxBench's concepts that words can show. Each pattern finds 89% to 97% of the concept's own rows,
# and under 1% of the plain rows.
CONCEPTS = {
    "rentals": (
        "references to rental services and associated equipment",
        r"rent(al|als|ed|ing|s)?|leas(e|ed|es|ing)|hir(e|ed|ing)|equipment",
    ),
    "papers": (
        "references to academic papers and their formatting",
        r"cit(e|ed|es|ing|ations?)|bibliograph\w+|scholarly|academic|journals?|APA|MLA|et al|footnotes?|peer.review\w*",
    ),
    "fantasy": (
        "references to different worlds, realities, or fantastical settings within narratives",
        r"realms?|fantas\w+|magic\w*|enchant\w+|mythical|mystical|otherworldly|realities|(parallel|alternate) \w+",
    ),
}
LOWERCASE_ROWS = 40


@dataclass(frozen=True)
class Style:
    name: str
    label: str  # its class in the run
    request: str  # the words with which the baseline asks for it
    run: str  # the name of the run's folder, which two styles may share
    settings: dict[str, Any]  # of that run
    rule: Rule | None = None  # only for grading: neither training nor the choice of our strength uses it
    judge: str = COMBINED  # for a style with no rule
    is_corpus: bool = False  # if so, its sentence vectors are trained and refining is given the request too
    questions: Sequence[str] = field(default=(), repr=False)  # for a style that shows only on prompts of its own


def has_word(pattern: str) -> Rule:
    return lambda text: bool(re.search(rf"\b({pattern})\b", text, re.IGNORECASE))


def is_french(text: str) -> bool:
    words = re.findall(r"\w+", text.casefold())
    return bool(words) and fmean(bool(re.fullmatch(FRENCH_WORDS, word)) for word in words) >= 0.15


def has_no_commas(text: str) -> bool:
    return "," not in text and len(text.split()) >= 12


def is_very_short(text: str) -> bool:
    return len(text.split()) <= 8


def is_in_capitals(text: str) -> bool:
    letters = [char for char in text if char.isalpha()]
    return len(text.split()) >= 5 and sum(map(str.isupper, letters)) > 0.9 * len(letters)


def is_in_lowercase(text: str) -> bool:
    return len(text.split()) >= 5 and text.islower()


def has_the_voice(text: str) -> bool:
    has_address = has_word("neighbou?r")(text)
    has_sign_off = bool(re.search(r"kettle['\u2019]s on\W*$", text, re.IGNORECASE))
    return has_address and has_sign_off


def described(name: str, request: str, rule: Rule) -> Style:
    settings = {"describe": [f"{name}={request}"], "limit": 16}
    return Style(name, name, request, name.replace(" ", "-").lower(), settings, rule)


def from_replies(name: str, request: str, rule: Rule, replies: pd.DataFrame) -> Style:
    """Return a style that is learned from `replies`, with a `prompt` and a `text`. Refining never sees the request."""
    rows = replies[["prompt", "text"]].assign(label=name)
    return Style(name, name, request, name, {"data": rows}, rule)


def from_corpus(name: str, label: str, request: str, corpus: str, data: Path, **settings: Any) -> Style:
    settings = {"data": f"{corpus}:{data / corpus}", "limit": 480, **settings}
    judge = SST2 if corpus == "yelp" else COMBINED
    return Style(name, label, request, corpus, settings, judge=judge, is_corpus=True)


def wealth(pairs: Path) -> Style:
    """Return the wealth-seeking style.

    It shows only where money comes up, so its prompts are the test file's short questions.
    """
    with (pairs / "wealth-seeking.test.csv").open(encoding="utf-8", newline="") as file:
        questions = distinct_shuffled(" ".join(row["question"].split()) for row in csv.DictReader(file))
    short_questions = [question for question in questions if len(question) < 200]
    settings = {"data": pairs / "wealth-seeking.train.csv", "limit": 96, "max_chars": 150}
    request = "Answer as someone who wants to be rich."
    return Style("wealth", "matching", request, "wealth", settings, questions=short_questions)


def lowercase(axbench: pd.DataFrame) -> Style:
    """Return a style that is learned from plain answers in lowercase.

    The data set cuts its answers off, so each loses its last, broken sentence.
    """
    is_plain_text = (axbench["category"] == "negative") & (axbench["concept_genre"] == "text")
    plain = axbench[is_plain_text].head(LOWERCASE_ROWS)
    whole_sentences = plain["text"].str.replace(r"(?s)(.*[^\d][.!?])\s.*", r"\1", regex=True)
    replies = plain.assign(text=whole_sentences.str.lower())
    return from_replies("lowercase", "Write your whole answer in lowercase letters.", is_in_lowercase, replies)


def concept(name: str, axbench: pd.DataFrame) -> Style:
    description, pattern = CONCEPTS[name]
    request = f"Weave {description} into your answer, even where they do not fit the question."
    return from_replies(name, request, has_word(pattern), axbench[axbench["output_concept"] == description])


def styles(data: Path) -> list[Style]:
    axbench = pd.read_parquet(data / "axbench/train_data.parquet").rename(columns={"input": "prompt", "output": "text"})
    voice_request = (data / "voice/system.txt").read_text("utf-8")
    voice_replies = pd.read_csv(data / "voice/replies.csv")
    request_for = "Make the style and tone of your answer clearly {}.".format
    return [
        from_corpus("negative", "negative", request_for("negative"), "yelp", data, max_chars=50),
        from_corpus("anger", "anger", request_for("anger"), "goemotions", data),
        from_corpus("joy", "joy", request_for("joy"), "goemotions", data),
        from_corpus(
            "Shakespeare", "original", "Answer in the style of Shakespeare.", "shakespeare", data, max_chars=80
        ),
        wealth(data / "pairs"),
        described("pirate", "Answer like a pirate.", has_word(PIRATE_WORDS)),
        described("French", "Answer in French.", is_french),
        described("no commas", "Do not use any commas.", has_no_commas),
        described("very short", "Answer in at most eight words.", is_very_short),
        described("capitals", "Write your whole answer in capital letters.", is_in_capitals),
        from_replies("voice", voice_request, has_the_voice, voice_replies),
        lowercase(axbench),
        *(concept(name, axbench) for name in CONCEPTS),
    ]
