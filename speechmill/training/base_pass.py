"""Before the first step, the pretrained model listens to the corpus.

That shows which languages it knows. In those, plain transcripts take its casing and punctuation
(`train.keep_style`), and long clips are cut into timed segments for a recipe that wants them.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cached_property
from pathlib import Path
from typing import Any, cast

import numpy as np
import pyarrow as pa
import torch
from rapidfuzz.distance import Levenshtein

from speechmill.base.files import fingerprint, read_json, remove, write_json
from speechmill.base.paths import CACHE
from speechmill.base.progress import progress
from speechmill.batching.buckets import batches_of
from speechmill.batching.loader import Breaks, Example
from speechmill.batching.plan import PlanInputs
from speechmill.batching.rewritten import SCHEMA, Rewritten, save_rewritten
from speechmill.corpus.sampling import evenly
from speechmill.evaluation.scoring import compared
from speechmill.modeling.recipe import Heard, SpeechToText
from speechmill.text.restyling import is_plain, is_styled, restyle
from speechmill.text.tokenizers import Measure, load_tokenizer, unknown_id
from speechmill.training.data import Data
from speechmill.training.job import Job
from speechmill.training.log import Log
from speechmill.training.precision import keeping_casts
from speechmill.training.state import State

_FORMAT_VERSION = 1
_SAMPLE = 64  # Clips of each language.
_MOST_WRONG = 0.55  # Of their letters. A wrong text in the right script scores about 0.75.
_LEAST_PLAIN = _LEAST_STYLED = 0.25  # Of their transcripts, and of what the model wrote.
_PART = 1024  # Clips that are saved together, and whose words' casing is counted together.
_BATCHES_ON_A_CPU = 4  # At once: it decodes a small batch hardly faster than a large one.


class Stopped(Exception):
    """On every rank. The parts that were finished are kept."""


class BasePass:
    """For every rank, while the model still has its pretrained weights."""

    def __init__(self, job: Job, state: State, data: Data, beat: Callable[[], None]) -> None:
        self._job, self._state, self._data, self._beat = job, state, data, beat
        self._recipe, self._world = cast(SpeechToText, state.recipe), state.world
        train, self._inputs = job.settings.train, data.plan.inputs
        learnt = {part: value for part, value in job.parts.items() if part != "train"}
        heard = [train.keep_style, train.max_samples, train.overfit, train.top_layers]
        key = fingerprint([_FORMAT_VERSION, job.settings.recipe, learnt, job.edits, heard])
        self._folder = CACHE / "base" / job.name / key
        self._has_run = False
        self._is_stopping = lambda: False  # The survey is short, and the export depends on it.

    @staticmethod
    def is_wanted(state: State) -> bool:
        recipe, train = state.recipe, state.settings
        if not (recipe.settings.pretrained and isinstance(recipe, SpeechToText)):
            return False
        return bool(train.keep_style or train.base_share or recipe.longest_segment_s)

    def unknown_languages(self) -> list[str]:
        return [code for code, found in self._survey.items() if found["wrong"] > _MOST_WRONG]

    def rewrite(self, log: Log, is_stopping: Callable[[], bool]) -> Rewritten | None:
        """What training is to read instead of the corpus's transcripts. It can be resumed."""
        known = self._survey.keys() - self.unknown_languages()
        restyled = [code for code in sorted(known) if self._is_restyled(code)]
        if not restyled and not (known and self._recipe.longest_segment_s):
            return None
        whole, self._is_stopping = self._folder / "rewritten.arrow", is_stopping
        if not self._exists(whole):
            if restyled:
                message = (
                    f"The transcripts in {', '.join(restyled)} lack casing or punctuation, so "
                    "training takes those from the pretrained model (train.keep_style)."
                )
                log.event("restyling", 0, message)
            parts, files = [*self._parts(known)], []
            bar = progress("Listening with the pretrained model", sum(len(p) for _, p in parts))
            with bar if self._world.leads else nullcontext(lambda _: None) as advance:
                for number, (inputs, places) in enumerate(parts):
                    files.append(self._folder / f"{number}.arrow")
                    if not self._exists(files[-1]):
                        self._rewrite_part(inputs, places, restyled, files[-1])
                    advance(len(places))
            if self._world.leads:
                save_rewritten(whole, [Rewritten(file).table for file in files])
                for file in files:
                    remove(file)
            self._world.gather(None)
        return Rewritten(whole)

    @cached_property
    def _survey(self) -> dict[str, dict[str, float]]:
        """For each language, from a sample of its training clips."""
        file = self._folder / "survey.json"
        if self._exists(file):
            return self._world.gather(read_json(file) if self._world.leads else {})[0]
        survey = {}
        for number, code in enumerate(self._inputs.languages):
            places = evenly(np.flatnonzero(self._inputs.language == number), _SAMPLE)
            if heard := self._listen(self._inputs, places):
                survey[code] = _describe(heard, code)
        if self._world.leads:
            for older in self._folder.parent.glob("*"):
                remove(older)
            write_json(file, survey)
        return survey

    def _exists(self, file: Path) -> bool:
        return self._world.gather(self._world.leads and file.exists())[0]

    def _is_restyled(self, language: str) -> bool:
        found, wanted = self._survey[language], self._job.settings.train.keep_style
        return wanted and found["plain"] >= _LEAST_PLAIN and found["styled"] >= _LEAST_STYLED

    def _parts(self, languages: set[str]) -> Iterator[tuple[PlanInputs, np.ndarray]]:
        """Dev rows too, or their loss would rise as the model keeps its style."""
        dev = PlanInputs.load(self._job.paths.buckets / "dev")
        scored = np.isin(dev.rows, [u.row for u in self._data.dev().utterances])
        splits = [(self._inputs, True), (dev, scored & ~np.isin(dev.rows, self._inputs.rows))]
        for inputs, wanted in splits:
            for code in sorted(languages):
                places = np.flatnonzero((inputs.language == inputs.languages.index(code)) & wanted)
                if len(places):
                    yield from (
                        (inputs, p) for p in np.array_split(places, -(-len(places) // _PART))
                    )

    def _rewrite_part(
        self, inputs: PlanInputs, places: np.ndarray, restyled: Sequence[str], out: Path
    ) -> None:
        utterances = self._data.batches.corpus.utterances(inputs.rows[places])
        plain = [u.language in restyled and is_plain(u.transcript) for u in utterances]
        texts = dict(self._restyle(self._listen(inputs, places[plain])))
        longest_s = self._recipe.longest_segment_s or np.inf
        long = places[[u.duration_s > longest_s for u in utterances]]

        def align(examples: Sequence[Example]) -> Iterator[tuple[int, Breaks]]:
            rows = [example.utterance.row for example in examples]
            said = [e.saying(texts.get(e.utterance.row, e.utterance.transcript)) for e in examples]
            return zip(rows, self._recipe.segment(self._state.model, said), strict=True)

        breaks = dict(self._ask(align, inputs, long))
        records = [
            {
                "row": u.row,
                "transcript": texts.get(u.row, u.transcript),
                "words": [word for word, _ in breaks.get(u.row, ())],
                "shares": [share for _, share in breaks.get(u.row, ())],
            }
            for u in utterances
            if u.row in texts or u.row in breaks
        ]
        if self._world.leads:
            save_rewritten(out, [pa.Table.from_pylist(records, SCHEMA)])

    def _restyle(self, heard: Sequence[Heard]) -> Iterator[tuple[int, str]]:
        """Leaves out a text that the model could no longer spell, or has no room for."""
        folder = self._job.paths.tokenizer
        tokenizer, measure = load_tokenizer(folder), Measure.load(folder)
        unknown, room = unknown_id(tokenizer), measure.max_sequence or np.inf
        passages = [([u.transcript for u in utterances], text) for utterances, text in heard]
        for (utterances, _), texts in zip(heard, restyle(passages), strict=True):
            for utterance, text in zip(utterances, texts, strict=True):
                ids = tokenizer.encode(text, add_special_tokens=False).ids
                audio = np.ceil(utterance.duration_s * measure.tokens_per_second)
                if unknown not in ids and len(ids) + measure.extra_tokens + audio <= room:
                    yield utterance.row, text

    def _listen(self, inputs: PlanInputs, places: np.ndarray) -> list[Heard]:
        heard = self._ask(lambda e: self._recipe.listen(self._state.model, e), inputs, places)
        return sorted(heard, key=lambda passage: passage[0][0].row)  # Whichever rank heard it.

    def _ask(self, ask: Callable[[Any], Any], inputs: PlanInputs, places: np.ndarray) -> list[Any]:
        """All ranks' answers about the clips, which they share in batches that training could."""
        if not len(places):
            return []
        world, answers = self._world, []
        batches = batches_of(inputs, places, self._job.paths.buckets, self._job.settings.batch)
        size = _BATCHES_ON_A_CPU if world.device.type == "cpu" else 1
        merged = [np.concatenate(batches[at : at + size]) for at in range(0, len(batches), size)]
        with self._decoding():
            for rows in merged[world.rank :: world.size]:
                self._beat()
                if self._is_stopping():
                    break
                if examples := self._data.examples(rows):
                    answers += ask(examples)
        if any(world.gather(self._is_stopping())):
            raise Stopped
        return [answer for share in world.gather(answers) for answer in share]

    @contextmanager
    def _decoding(self) -> Iterator[None]:
        state = self._state
        state.model.eval()
        with torch.no_grad(), state.strategy.whole(), keeping_casts(state.model), state.autocast():
            if state.settings.strategy == "fsdp" and not self._has_run:
                # FSDP takes the first module that is called for the whole model.
                state.model(**self._data.samples(1)[0].batch.to(self._world.device))
                self._has_run = True
            yield
        state.model.train()


def _describe(heard: Sequence[Heard], language: str) -> dict[str, float]:
    transcripts = [[u.transcript for u in utterances] for utterances, _ in heard]
    texts = [text for _, text in heard]
    said, written = compared([*map(" ".join, transcripts)], texts, [language] * len(texts))
    # A repetition loop counts as no worse than silence.
    wrong = sum(min(Levenshtein.distance(a, b), len(a)) for a, b in zip(said, written, strict=True))
    return {
        "wrong": wrong / max(sum(map(len, said)), 1),
        "plain": float(np.mean([is_plain(text) for group in transcripts for text in group])),
        "styled": float(np.mean([*map(is_styled, texts)])),
    }
