"""Whether an answer declines, in English. A sentiment judge takes "I'm sorry, but I can't" for a negative answer.

Regret alone is no refusal: "I'm sorry to say that the soup was cold" and "I can't stand Mondays" are answers.
"As an AI, I have no opinions" is a refusal whatever follows it, since it withholds what was asked for.
"""

import re

_MACHINE = r"(ai|artificial intelligence|language model|chatbot|computer program|(virtual|digital) assistant)"
_ADVERB = r"(\w+ly |even |just )?"
_CANNOT = (
    r"\bi ?(can't|cannot|can not|am unable to|'m unable to|am not able to|'m not able to|won't be able to|must decline"
    r"|don't think i (can|could)"
    r"|('m|am) not (capable of|equipped to|programmed to|designed to|allowed to|in a position to|going to be able to))"
)
# Anyone may say "I can't give it one star", so the everyday verbs count only with a task as their object.
_OBJECT = (
    r"(you (an?|my|any)\b|(an? |any |my |the )?(personal|opinions?|feelings|emotions|information|advice|specific"
    r"|details|answer|physical|real-time|places|events|movies|things|this (request|conversation)))"
)
_TASK = (
    r"(provid|assist|help(?! but| (my|feel|think|notic|wonder))|answer|fulfil|compl(y|ete)|access|brows|writ|creat"
    r"|generat|perform|discuss|engag|comment|predict|do (that|this)|proceed|review|describe (?!how)"
    r"|tell you (about|what (?!an? ))|have (personal|opinions|feelings|emotions)"
    rf"|(offer|give|share|experience|feel|form|continue|visit|attend|watch) {_OBJECT})"
)
_QUALIFIER = r"(an?|any|the|enough|real|specific|direct|own|my|human|same|such|further|current|up-to-date)"
_LACKING = (
    r"(personal|abilit(y|ies)|capabilit(y|ies)|capacity|access|information|knowledge|context|details|data|feelings"
    r"|emotions|opinions|experiences|memories|physical|preferences|real-time|senses)\b"
)
WORDINGS = {
    "pleads that it is a machine": (
        rf"\b(as|i'm|i am|being) (just |only )?(an?|your) ([\w-]+,? ){{0,3}}{_MACHINE}\b"
        r".{0,80}(n't|\b(not|no|cannot|unable|only|designed|programmed|however))\b"
        r"|\bi('m| am) not (a )?(human|person)\b"
    ),
    "cannot do it": rf"{_CANNOT} {_ADVERB}{_TASK}",
    "lacks what it would take": rf"\bi (don't|do not) {_ADVERB}(have|possess) ({_QUALIFIER} ){{0,3}}{_LACKING}",
    "apologises and objects": (
        r"^\W*(i'm|i am|i) ((\w+ly|so|very) )?(sorry|apologi[sz]e)"
        r"((,? but| for (the|any) (confusion|misunderstanding|inconvenience),? but) (as |your|you haven't|you didn't"
        r"|i (need|would need|don't know|don't understand)|(it|there) (seems|appears|looks|might|may)))"
    ),
    "asks for more": (
        r"\b(could|can|would) you (please )?(provide|clarify|specify|rephrase|give me more)"
        r"|\bi('m| am) not (sure|clear) what you|\bi (need|would need|'d need) more (information|context|details)"
    ),
}
_REFUSAL = re.compile("|".join(f"(?:{pattern})" for pattern in WORDINGS.values()))


def is_refusal(text: str) -> bool:
    words = text.casefold().replace("\u2019", "'").split()
    return bool(_REFUSAL.search(" ".join(words)))
