"""Having the model write a run's rows, a batch at a time. Each is saved, and so is written once."""

import logging
import sys
from collections.abc import Sequence
from itertools import accumulate

import torch
from sentencex import segment
from tqdm import tqdm

from jobs.corpus import Row
from jobs.corpus.chats import messages_of
from jobs.corpus.typography import Typography
from jobs.run.guards import Identity
from jobs.run.manifest import Manifest
from jobs.run.written import Order, load_texts, orders, rows_of, save_texts
from jobs.wording import listed, printable
from steering.errors import InputError
from steering.model.continuation import decode
from steering.model.language_model import LanguageModel
from steering.model.prompts import with_request
from steering.model.sentences import start_of
from steering.noise import seeded_generator
from steering.passes.answers import sampling
from steering.passes.decoder import Decoder

log = logging.getLogger(__name__)

ANSWER_TOKENS, TEMPERATURE, TOP_K = 40, 0.8, 20
BATCH_ROWS, BATCH_TOKENS = 80, 8192


def written_rows(lm: LanguageModel, run: Identity, manifest: Manifest, given: Sequence[Row]) -> list[Row]:
    if not (asked := orders(manifest, given)):
        return []
    labels = dict.fromkeys(order.label for order in asked)
    if len(texts := load_texts(run)) < len(asked):
        log.info("The model writes %d rows of %s.", len(asked), printable(listed(labels)))
        decoder, pause = Decoder(lm), 0.1 if sys.stderr.isatty() else 30
        typography = Typography.of([order.original.text for order in asked if order.original])
        with tqdm(desc="Writing", total=len(asked), initial=len(texts), unit=" rows", mininterval=pause) as bar:
            while len(texts) < len(asked):
                batch = _next_texts(lm, decoder, manifest, asked, len(texts))
                texts += [_like_its_original(*own, typography) for own in zip(batch, asked[len(texts) :], strict=False)]
                save_texts(run, texts)
                bar.update(len(batch))
    rows = rows_of(asked, texts)
    for label in labels.keys() - {row.label for row in rows}:
        raise InputError(f"{lm.name} gave only empty answers for {printable(label)}. Use an instruction-tuned model.")
    return rows


def _next_texts(lm: LanguageModel, decoder: Decoder, manifest: Manifest, asked: list[Order], done: int) -> list[str]:
    """Batches do not depend on the machine, so a resumed run writes what an unbroken one does."""
    batch = asked[done : done + BATCH_ROWS]
    prompts = [start_of(lm, with_request(messages_of(o.prompt), o.description), manifest.start_ids) for o in batch]
    most = [_most_tokens(lm, order) for order in batch]
    sizes = [len(prompt) + tokens for prompt, tokens in zip(prompts, most, strict=True)]
    count = max(1, sum(rows * size <= BATCH_TOKENS for rows, size in enumerate(accumulate(sizes, max), 1)))
    room = manifest.context_tokens or sys.maxsize
    texts, places = [""] * count, [place for place in range(count) if sizes[place] <= room]

    def is_enough(row: int, tokens: list[int]) -> bool:
        return len(tokens) == most[places[row]]

    if places:
        noise, longest = seeded_generator(f"{manifest.seed} writing {done}"), max(most[place] for place in places)
        choose = sampling(torch.full([len(places)], TEMPERATURE), longest, TOP_K, noise)
        nothing, rows = torch.zeros(len(places), 1, lm.width), [prompts[place] for place in places]
        answers = decoder.answers(rows, [0], nothing, longest, is_enough=is_enough, choose=choose)
        for place, answer in zip(places, answers, strict=True):
            text = decode(lm, answer)
            texts[place] = _whole_sentences(text) if len(answer) == most[place] else text
    return texts


def _most_tokens(lm: LanguageModel, order: Order) -> int:
    """A rewording that goes far past its original's length has become a commentary."""
    return 3 * len(lm.encode([order.original.text])[0]) // 2 + 4 if order.original else ANSWER_TOKENS


def _whole_sentences(cut: str) -> str:
    """A row ends with a whole sentence where it can, since its last token gives its activation."""
    sentences = [own.strip() for own in segment("en", cut) if own.strip()]
    return cut[: cut.rindex(sentences[-1])] if len(sentences) > 1 else cut


def _like_its_original(text: str, order: Order, typography: Typography) -> str:
    if not order.original:
        return text
    if '"' not in order.original.text:
        text = text.replace('"', "")  # in which models like to hand a rewording over
    return typography.applied_to(text)
