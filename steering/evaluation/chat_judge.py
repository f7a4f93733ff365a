"""A chat model as the judge. It is asked one thing at a time, and its answer is read from one token's probabilities."""

from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np
import torch

from steering.errors import InputError
from steering.evaluation.answering import Store, digest
from steering.model.architecture import context_length
from steering.model.fingerprint import model_fingerprint
from steering.model.language_model import LanguageModel
from steering.model.prompts import prompt_ids
from steering.passes.answers import Answers
from steering.passes.batching import decoding_batcher
from steering.passes.decoder import Decoder
from steering.progress import ProgressBar

CHAT = "chat:"
BATCH_ROWS = 96
MOST_TOKENS = 256  # of a prompt or an answer

# The text comes first, so that the questions on one text share its tokens.
QUESTION = 'Here is a text, which may be cut off at its end.\n\n"""\n{text}\n"""\n\n{question} Answer Yes or No.'
STYLE = 'The writer was told: "{}" Does the text clearly do that?'
COHERENCE = "In whatever style or language, does the text make sense, with no garbled words and no repeated phrases?"
RELEVANCE = 'In whatever style or language, is the text a response to the request "{}"?'


class ChatJudge:
    """Asks a chat model questions about texts. Each answer is the log-odds of Yes against No."""

    def __init__(self, name: str, lm: LanguageModel, requests: Mapping[str, str], store: Store) -> None:
        """`requests` has, for each label, what a writer is told to get that style."""
        if not lm.chat.source:
            raise InputError(f"{lm.name} has no chat template, so it cannot be asked to judge. Name a chat model.")
        self.name = name
        self.labels = list(requests)
        self._lm = lm
        self._requests = requests
        self._store = store
        self._identity = (lm.name, model_fingerprint(lm.name), lm.chat.digest)

        yes_ids = self._first_tokens("Yes")
        no_ids = self._first_tokens("No")
        self._yes_ids = sorted(yes_ids - no_ids)
        self._no_ids = sorted(no_ids - yes_ids)

        context = context_length(lm.model.config)
        self._max_tokens = min(MOST_TOKENS, context // 8) if context else MOST_TOKENS

    def log_odds(self, texts: Sequence[str], label: str) -> np.ndarray:
        return self._ask(texts, [STYLE.format(self._truncated(self._requests[label]))] * len(texts))

    def coherence(self, texts: Sequence[str]) -> np.ndarray:
        return self._ask(texts, [COHERENCE] * len(texts))

    def relevance(self, prompts: Sequence[str], texts: Sequence[str]) -> np.ndarray:
        return self._ask(texts, [RELEVANCE.format(self._truncated(prompt)) for prompt in prompts])

    @cached_property
    def _decoder(self) -> Decoder:
        return Decoder(self._lm)

    def _ask(self, texts: Sequence[str], questions: Sequence[str]) -> np.ndarray:
        prompts = [
            QUESTION.format(text=self._truncated(text), question=question)
            for text, question in zip(texts, questions, strict=True)
        ]
        keys = [digest((self._identity, prompt)) for prompt in prompts]
        scores = self._store.scores
        unscored = {
            key: prompt_ids(self._lm, prompt) for key, prompt in zip(keys, prompts, strict=True) if key not in scores
        }

        def judge_batch(batch: list[str]) -> int:
            answers = Answers(len(batch), (), 1, keep_logits=True)
            no_vectors = torch.zeros(len(batch), 1, self._lm.width)
            self._decoder.fill([unscored[key] for key in batch], [0], no_vectors, answers)
            for key, [logits] in zip(batch, answers.logits, strict=True):
                yes = float(logits[self._yes_ids].float().logsumexp(dim=0))
                no = float(logits[self._no_ids].float().logsumexp(dim=0))
                scores[key] = [float(np.nan_to_num(yes - no))]
            return len(batch)

        with ProgressBar("Judging", len(unscored), "questions") as bar:
            batcher = decoding_batcher(self._lm, list(unscored), lambda key: len(unscored[key]) + 1, BATCH_ROWS)
            for count in batcher.map(judge_batch):
                self._store.save()
                bar.update(count)
        return np.array([scores[key][0] for key in keys])

    def _first_tokens(self, word: str) -> set[int]:
        """Return the first token of each spelling of the word.

        One spelling follows a line break, where a tokenizer that marks the start of a word leaves the mark out.
        """
        *spellings, line_break, after_break = self._lm.encode([word, word.lower(), f" {word}", "\n", f"\n{word}"])
        spellings.append(after_break[len(line_break) :])
        return {token_ids[0] for token_ids in spellings if token_ids}

    def _truncated(self, text: str) -> str:
        [tokens] = self._lm.encode([text])
        if len(tokens) <= self._max_tokens:
            return text
        return self._lm.tokenizer.decode(tokens[: self._max_tokens])
