"""The stage that completes a run's rows: the model writes those that it is to, and long texts are cut."""

import logging
import re
import sys
import time
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from sentencex import segment
from torch.nn.utils.rnn import pad_sequence
from tqdm import tqdm

from jobs.corpus import Row
from jobs.corpus.chats import messages_of
from jobs.corpus.typography import Typography
from jobs.run import corpus_file
from jobs.run.files import Identity
from jobs.run.ledger import WHOLE
from jobs.run.manifest import Manifest
from jobs.run.status import warn_of_skipped
from jobs.run.written import REWORD, Order, load_texts, orders, rows_of, save_texts
from jobs.wording import listed, printable
from jobs.work.job import Job
from steering.errors import InputError
from steering.evaluation.refusals import is_refusal
from steering.evaluation.wording import loops
from steering.model.chat import RefusedChat
from steering.model.continuation import answer_text
from steering.model.language_model import LanguageModel
from steering.model.prompts import with_request
from steering.model.sentences import start_of
from steering.passes.answers import gumbel_noise, sampling
from steering.passes.batching import decoding_batcher
from steering.passes.decoder import Decoder

log = logging.getLogger(__name__)

ANSWER_TOKENS, TEMPERATURE, TOP_K = 40, 0.8, 20
BATCH_ROWS = 80  # each batch is saved


def complete_rows(job: Job) -> bool:
    if job.lockstep.any(job.run.lacks_rows):
        _write_and_cut(job)
    if job.is_first:
        warn_of_skipped(job.run)
    return True


def _write_and_cut(job: Job) -> None:
    if job.settings.zero3 and job.run.lacks_written_rows:
        raise InputError("A sharded model does not write rows. Go on with --device-map auto until the run trains.")
    lm = job.lm
    job.commit(has_work=True)

    def left() -> list[str]:
        job.run = job.run.reread()
        return [WHOLE] if job.run.lacks_rows else []

    def complete(_: str) -> None:
        run = job.run
        if run.lacks_written_rows:
            written = written_rows(lm, run.identity, run.manifest, corpus_file.rows_in(run.corpus))
            content = corpus_file.with_rows(run.corpus, written, run.manifest, lm)
            run = run.reread()
            run.corpus = content
        content = corpus_file.with_cuts(run.corpus, run.uncut, lm) if len(run.uncut) else run.corpus
        run.identity.require_current()
        corpus_file.write(run.path, run.manifest, content)

    job.share("rows", left, complete)


def written_rows(lm: LanguageModel, run: Identity, manifest: Manifest, given: Sequence[Row]) -> list[Row]:
    if not (asked := orders(manifest, given)):
        return []
    labels = dict.fromkeys(order.label for order in asked)
    texts, earlier_seconds = load_texts(run)
    began = time.monotonic() - earlier_seconds
    if len(texts) < len(asked):
        log.info("The model writes %d rows of %s.", len(asked), printable(listed(labels)))
        typography = Typography.of([order.original.text for order in asked if order.original])
        pause = 0.1 if sys.stderr.isatty() else 30
        with tqdm(desc="Writing", total=len(asked), initial=len(texts), unit=" rows", mininterval=pause) as bar:
            for batch in _texts(lm, manifest, asked, len(texts)):
                pairs = list(zip(batch, asked[len(texts) :], strict=False))
                texts += ["" if _is_junk(*own) else _like_its_original(*own, typography) for own in pairs]
                save_texts(run, texts, time.monotonic() - began)
                bar.update(len(batch))
    rows = rows_of(asked, texts)
    for label in labels.keys() - {row.label for row in rows}:
        raise InputError(
            f"{lm.name} wrote only empty or broken rows for {printable(label)}. Use an instruction-tuned model."
        )
    return rows


class _Task(NamedTuple):
    prompt: Sequence[int]
    most_tokens: int
    seed: str  # each row has its own, so that its text does not depend on the batch


def _texts(lm: LanguageModel, manifest: Manifest, asked: list[Order], done: int) -> Iterator[list[str]]:
    """The texts of the orders after the first `done`, a batch at a time. One that the model cannot read is empty."""
    decoder, room, tasks = Decoder(lm), manifest.context_tokens or sys.maxsize, []
    for place, order in enumerate(asked[done:], done):
        try:
            prompt = start_of(lm, with_request(messages_of(order.prompt), order.description), manifest.start_ids)
        except RefusedChat:  # the user's row with this prompt is reported
            prompt = ()
        tasks.append(_Task(prompt, _most_tokens(lm, order), f"{manifest.seed} writing {place}"))

    def tokens(task: _Task) -> int:
        return len(task.prompt) + task.most_tokens

    def fits(task: _Task) -> bool:
        return bool(task.prompt) and tokens(task) <= room

    def write(batch: list[_Task]) -> list[str]:
        texts = iter(_sampled(lm, decoder, fitting) if (fitting := list(filter(fits, batch))) else ())
        return [next(texts) if fits(task) else "" for task in batch]

    return decoding_batcher(lm, tasks, tokens, BATCH_ROWS).map(write)


def _sampled(lm: LanguageModel, decoder: Decoder, tasks: list[_Task]) -> list[str]:
    noise = pad_sequence([gumbel_noise((task.most_tokens, TOP_K), task.seed) for task in tasks], batch_first=True)

    def is_cut(row: int, tokens: list[int]) -> bool:
        return len(tokens) == tasks[row].most_tokens

    prompts, unsteered = [task.prompt for task in tasks], torch.zeros(len(tasks), 1, lm.width)
    choose = sampling(TEMPERATURE * noise)
    answers = decoder.answers(prompts, [0], unsteered, noise.shape[1], is_enough=is_cut, choose=choose)
    texts = [answer_text(lm, prompt, answer) for prompt, answer in zip(prompts, answers, strict=True)]
    return [_whole_sentences(text) if is_cut(row, answers[row]) else text for row, text in enumerate(texts)]


def _most_tokens(lm: LanguageModel, order: Order) -> int:
    """A rewording that goes far past its original's length has become a commentary."""
    return 3 * len(lm.encode([order.original.text])[0]) // 2 + 4 if order.original else ANSWER_TOKENS


def _whole_sentences(cut: str) -> str:
    """A row ends with a whole sentence where it can, since its last token gives its activation."""
    sentences = [own.strip() for own in segment("en", cut) if own.strip()]
    return cut[: cut.rindex(sentences[-1])] if len(sentences) > 1 else cut


def _is_junk(text: str, order: Order) -> bool:
    """A row that loops or declines would teach that as its style, and a rewording that is none would teach nothing."""
    if loops(text) or is_refusal(text):
        return True
    if not order.original:
        return False
    words, original, request = (re.findall(r"\w+", own.casefold()) for own in (text, order.original.text, REWORD))
    echoed = (set(pairwise(words)) - set(pairwise(original))) & set(pairwise(request))
    return words == original or len(echoed) > 1


def _like_its_original(text: str, order: Order, typography: Typography) -> str:
    if not order.original:
        return text
    if '"' not in order.original.text:
        text = text.replace('"', "")  # in which models like to hand a rewording over
    return typography.applied_to(text)
