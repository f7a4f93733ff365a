"""A teacher is the frozen model, brought to answer in the style by its context or by a vector."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from steering.model.chat import SYSTEM
from steering.model.prompts import Prompt, as_chat, as_messages, last_turn, with_request
from trainer.refining.material import Exchange

# These say who wrote an example's answer. They are stored with the vector.
REPLIES = "replies"
DEMONSTRATIONS = "demonstrations"
REQUEST = "request"
CORPUS = "corpus"
STUDENT = "student"

# Steering alone makes a chat model decline. These words say nothing of any style.
AS_A_PERSON = "Answer in the first person, as a person would, without saying that you are an AI."


@dataclass(frozen=True)
class Teacher:
    name: str
    vector: Tensor  # [layer, hidden] on all layers. It is zero unless the teacher is steered
    request: str = ""
    demonstrations: Sequence[Exchange] = ()
    temperature: float = 0.7

    def context_for(self, prompt: Prompt) -> Prompt:
        """Return the prompt as this teacher reads it: after its demonstrations, and with its request."""
        if self.demonstrations:
            texts = []
            for demonstration in self.demonstrations:
                texts += [last_turn(demonstration.prompt), demonstration.reply]
            turns = as_messages(prompt)
            system_turns = 1 if turns[0]["role"] == SYSTEM else 0
            prompt = [*turns[:system_turns], *as_chat(texts), *turns[system_turns:]]
        return with_request(prompt, self.request)
