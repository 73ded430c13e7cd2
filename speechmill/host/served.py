"""A loaded model, and the state that all requests share."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np

from speechmill.audio.silence import Audio
from speechmill.base.errors import UserError
from speechmill.evaluation.speaker import Sampling
from speechmill.evaluation.transcriber import require_languages
from speechmill.host.errors import ApiError
from speechmill.host.metrics import Metrics
from speechmill.host.settings import HostSettings
from speechmill.host.worker import Worker
from speechmill.modeling.opening import StoredModel
from speechmill.modeling.recogniser import Recogniser
from speechmill.text.terms import Terms

_LONG_AT_ONCE = 4


class Served:
    """One version. A request keeps the one that it began with, whatever goes live meanwhile."""

    def __init__(self, stored: StoredModel, name: str, version: str, settings: HostSettings):
        self.stored, self.name, self.version = stored, name, version
        self.speaks, self.loaded_at = stored.speaks, int(time.time())
        if self.speaks and not settings.terms:
            self.model: Any = stored.speaker(settings.device)
        else:
            self.model = stored.recogniser(settings.device).with_terms(settings.terms)
        self.languages = [*(stored.trained_languages or self.model.languages)]
        self.voices = [*getattr(self.model, "speakers", ())]
        # A `Recogniser` for each set of options. Requests share a batch only if they share one.
        self._search = {"beams": settings.beams, "batch_seconds": settings.batch_seconds}
        self.recogniser = lru_cache(32)(self._recogniser)
        self.language = settings.language and self.code(settings.language, "--language")

    def _recogniser(self, keywords: Terms = (), **options: Any) -> Recogniser:
        return replace(self.model.with_terms(keywords), **self._search, **options)

    def code(self, label: str, where: str) -> str:
        """Of a language that the model takes."""
        code = label if label in self.languages else self.stored.language_code(label, where)
        if known := self.model.languages:
            require_languages([code], known, self.stored.folder)
        return code

    def rehearse(self) -> None:
        """Shows that it runs, and spares the first request the libraries' lazy set-up."""
        language = self.language or next(iter(self.languages), "en")
        if self.speaks:
            self.model.speak("", language, Sampling(steps=2))
            return
        noise = np.random.default_rng(0).normal(0, 0.1, self.model.sample_rate).astype(np.float32)
        self.model.pieces(Audio(0.0, noise))
        self.recogniser(keeps_silence=True).transcribe([noise], [language])

    @contextmanager
    def refusing(self, code: str, param: str | None = None) -> Iterator[None]:
        """Answers a `UserError` with a 400, which does not show where the model is on disk."""
        try:
            yield
        except UserError as error:
            message = str(error).replace(str(self.stored.folder), self.name)
            raise ApiError(400, code, message, param) from None


class Host:
    served: Served  # Set by `serve`, before the server listens.

    def __init__(self, name: str, settings: HostSettings) -> None:
        self.name, self.settings, self.metrics = name, settings, Metrics()
        self.worker = Worker(self.metrics)
        self.is_stale = False  # Whether the live release cannot be read or loaded.
        self.metrics.stale.set_function(lambda: self.is_stale)
        self.long_recordings = asyncio.Semaphore(_LONG_AT_ONCE)  # Each holds minutes of samples.

    def serve(self, stored: StoredModel, version: str) -> None:
        """Loads a model beside the one being served, and switches to it only if it runs."""
        if hasattr(self, "served") and stored.speaks != self.served.speaks:
            raise UserError("One of the two speaks, and the other transcribes. Restart to change.")
        new = Served(stored, self.name, version, self.settings)
        with stored.explaining_errors():
            self.worker.thread.submit(new.rehearse).result()
        self.served = new
        self.metrics.model.info({"model": self.name, "version": version})
