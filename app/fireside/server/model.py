"""What is being served."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, field

from fireside.core.worker import Loaded, Worker
from fireside.server.limits import Limits, Refusal


@dataclass(frozen=True)
class Model:
    loaded: Loaded
    name: str
    created: int = field(default_factory=lambda: int(time.time()))

    def spell(self, token: int) -> bytes:
        return self.loaded.tokenizer.token_bytes(token, special=True)


@dataclass
class Shared:
    """Between the server's owner, who alone sets `model`, and its thread, which alone changes the rest."""

    worker: Worker
    limits: Limits
    jobs: Iterator[int]
    model: Model | None = None
    places: int = 0  # taken in the queue

    def require_model(self) -> Model:
        if (model := self.model) is None:
            raise Refusal("No model is loaded yet.", status=503)
        return model
