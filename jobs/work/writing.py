"""The stage that completes a run's rows: the model writes the rows that are asked of it, and long texts are cut."""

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
from steering.model.sentences import start_context
from steering.passes.answers import gumbel_noise, sampling
from steering.passes.batching import decoding_batcher
from steering.passes.decoder import Decoder
from steering.progress import ProgressBar

log = logging.getLogger(__name__)

ANSWER_TOKENS = 40
TEMPERATURE = 0.8
TOP_K = 20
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


def written_rows(lm: LanguageModel, run: Identity, manifest: Manifest, user_rows: Sequence[Row]) -> list[Row]:
    """Return the rows that the model writes, resuming after the last saved batch."""
    asked = orders(manifest, user_rows)
    if not asked:
        return []
    labels = dict.fromkeys(order.label for order in asked)
    texts, earlier_seconds = load_texts(run)
    began = time.monotonic() - earlier_seconds
    if len(texts) < len(asked):
        log.info("The model writes %d rows of %s.", len(asked), printable(listed(labels)))
        typography = Typography.of([order.original.text for order in asked if order.original])
        with ProgressBar("Writing", len(asked), "rows", initial=len(texts), stays=True) as bar:
            for batch in _text_batches(lm, manifest, asked, len(texts)):
                orders_left = asked[len(texts) :]
                for text, order in zip(batch, orders_left, strict=False):
                    texts.append("" if _is_junk(text, order) else _like_its_original(text, order, typography))
                save_texts(run, texts, time.monotonic() - began)
                bar.update(len(batch))

    rows = rows_of(asked, texts)
    empty_labels = labels.keys() - {row.label for row in rows}
    if empty_labels:
        label = next(iter(empty_labels))
        raise InputError(
            f"{lm.name} wrote only empty or broken rows for {printable(label)}. Use an instruction-tuned model."
        )
    return rows


class _Task(NamedTuple):
    prompt: Sequence[int]
    most_tokens: int
    seed: str  # each row has its own, so that its text does not depend on the batch


def _text_batches(lm: LanguageModel, manifest: Manifest, asked: list[Order], done: int) -> Iterator[list[str]]:
    """Yield the texts of the orders after the first `done`, a batch at a time.

    An order whose prompt the model cannot read gets an empty text.
    """
    decoder = Decoder(lm)
    context_tokens = manifest.context_tokens or sys.maxsize
    tasks = []
    for place, order in enumerate(asked[done:], done):
        try:
            request = with_request(messages_of(order.prompt), order.description)
            prompt = start_context(lm, request, manifest.start_ids)
        except RefusedChat:  # the user's row with this prompt is reported
            prompt = ()
        tasks.append(_Task(prompt, _most_tokens(lm, order), f"{manifest.seed} writing {place}"))

    def tokens(task: _Task) -> int:
        return len(task.prompt) + task.most_tokens

    def fits(task: _Task) -> bool:
        return bool(task.prompt) and tokens(task) <= context_tokens

    def write(batch: list[_Task]) -> list[str]:
        fitting = [task for task in batch if fits(task)]
        texts = iter(_sampled(lm, decoder, fitting) if fitting else [])
        return [next(texts) if fits(task) else "" for task in batch]

    return decoding_batcher(lm, tasks, tokens, BATCH_ROWS).map(write)


def _sampled(lm: LanguageModel, decoder: Decoder, tasks: list[_Task]) -> list[str]:
    noise = pad_sequence([gumbel_noise((task.most_tokens, TOP_K), task.seed) for task in tasks], batch_first=True)

    def is_cut(row: int, tokens: list[int]) -> bool:
        return len(tokens) == tasks[row].most_tokens

    prompts = [task.prompt for task in tasks]
    unsteered = torch.zeros(len(tasks), 1, lm.width)
    choose = sampling(TEMPERATURE * noise)
    answers = decoder.answers(prompts, [0], unsteered, noise.shape[1], should_stop=is_cut, choose=choose)
    texts = [answer_text(lm, prompt, answer) for prompt, answer in zip(prompts, answers, strict=True)]
    return [_whole_sentences(text) if is_cut(row, answers[row]) else text for row, text in enumerate(texts)]


def _most_tokens(lm: LanguageModel, order: Order) -> int:
    """Return the token limit of a row. A rewording that goes far past its original's length has become a commentary."""
    if not order.original:
        return ANSWER_TOKENS
    original_tokens = len(lm.encode([order.original.text])[0])
    return 3 * original_tokens // 2 + 4


def _whole_sentences(cut: str) -> str:
    """Drop the last sentence of a text that was cut off, unless it is the only one.

    A row should end with a whole sentence, since its last token gives its activation.
    """
    sentences = [sentence.strip() for sentence in segment("en", cut) if sentence.strip()]
    if len(sentences) <= 1:
        return cut
    return cut[: cut.rindex(sentences[-1])]


def _is_junk(text: str, order: Order) -> bool:
    """Return whether a text must not become a row.

    One that loops or refuses would teach that as its style. A rewording that only repeats its original, or the request
    to reword it, would teach nothing.
    """
    if loops(text) or is_refusal(text):
        return True
    if not order.original:
        return False
    words = _words(text)
    original_words = _words(order.original.text)
    new_bigrams = set(pairwise(words)) - set(pairwise(original_words))
    echoed_bigrams = new_bigrams & set(pairwise(_words(REWORD)))
    return words == original_words or len(echoed_bigrams) > 1


def _words(text: str) -> list[str]:
    return re.findall(r"\w+", text.casefold())


def _like_its_original(text: str, order: Order, typography: Typography) -> str:
    if not order.original:
        return text
    if '"' not in order.original.text:
        text = text.replace('"', "")  # models often put a rewording in quotation marks
    return typography.applied_to(text)
