"""The one thread that runs models, on which concurrent requests share batches."""

import asyncio
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

from speechmill.audio.silence import Piece
from speechmill.evaluation.decoding import batches
from speechmill.host.metrics import Metrics
from speechmill.modeling.recogniser import Recogniser
from speechmill.modeling.segments import Segment, Transcript

T = TypeVar("T")


class _Job(NamedTuple):
    model: Recogniser
    piece: Piece
    language: str | None
    result: Future[list[Segment]]


class Worker:
    """A batch is whatever has gathered while the last one ran, so a lone request never waits."""

    def __init__(self, metrics: Metrics) -> None:
        self.thread = ThreadPoolExecutor(1, "model")
        self._metrics = metrics
        self._new: deque[_Job] = deque()
        self._waiting: list[_Job] = []  # Only the thread touches it.

    async def run(self, function: Callable[..., T], *args: Any) -> T:
        return await asyncio.wrap_future(self.thread.submit(function, *args))

    async def decode(
        self, model: Recogniser, pieces: Sequence[Piece], language: str | None
    ) -> list[Segment]:
        """If this is cancelled, the pieces that still wait are dropped."""
        jobs = [_Job(model, piece, language, Future()) for piece in pieces]
        self._new.extend(jobs)
        for _ in jobs:
            self.thread.submit(self._next_batch)
        found = await asyncio.gather(*(asyncio.wrap_future(job.result) for job in jobs))
        return [segment for segments in found for segment in segments]

    def _next_batch(self) -> None:
        """The oldest piece, with those that are nearest to it in length, since they pad least."""
        new = [self._new.popleft() for _ in range(len(self._new))]
        self._waiting = [job for job in (*self._waiting, *new) if not job.result.done()]
        if not self._waiting:
            return
        model = self._waiting[0].model
        alike = [job for job in self._waiting if job.model is model]
        durations = [model.batched_s(job.piece.duration_s) for job in alike]
        chosen = next(batch for batch in batches(durations, model.batch_seconds) if 0 in batch)
        if jobs := [alike[at] for at in chosen if alike[at].result.set_running_or_notify_cancel()]:
            self._metrics.batch_size.observe(len(jobs))
            _decode(model, jobs)
        self._waiting = [job for job in self._waiting if not job.result.done()]


def _decode(model: Recogniser, jobs: Sequence[_Job]) -> None:
    """A batch that fails is tried again piece by piece, so that one request cannot fail another."""
    waiting = [(Transcript(), job.piece, job.language) for job in jobs]
    try:
        model.decode(waiting)
    except Exception as error:
        if len(jobs) == 1:
            jobs[0].result.set_exception(error)
            return
    else:
        for job, (transcript, _, _) in zip(jobs, waiting, strict=True):
            job.result.set_result(transcript.segments)
        return
    for job in jobs:  # Outside `except`, whose traceback holds the batch's GPU memory.
        _decode(model, [job])
