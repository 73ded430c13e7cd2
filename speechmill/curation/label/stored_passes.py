"""The passes of the `label` stage: labelling, aligning, and a second model's transcripts.

Each runs only on the recordings whose result the store lacks. No filter is part of a key.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby, islice
from pathlib import Path
from typing import Any

from speechmill.audio.reader import AudioError
from speechmill.base.files import fingerprint
from speechmill.base.versions import STAGE_VERSIONS
from speechmill.corpus.parts import in_groups
from speechmill.corpus.store import Utterance
from speechmill.curation.align.command import as_row
from speechmill.curation.align.cuts import Limits, cut
from speechmill.curation.align.frames import Frames, FrameTask
from speechmill.curation.align.text import phrases_of
from speechmill.curation.label.recordings import Label, LabelOptions, label_recordings
from speechmill.curation.label.store import LabelStore
from speechmill.inference.blocks import blocks_of
from speechmill.inference.decode import decode
from speechmill.inference.passes import run_pass
from speechmill.inference.runner import Runner

# Results are stored after this much audio for each rank. Within it a killed pass goes on, but only
# if the source has not changed meanwhile.
_GROUP_S = 500 * 3600


@dataclass(frozen=True)
class Recording:
    utterance: Utterance
    content: list[Any]  # See `LabelStore.content_of`.
    lines: dict[int, str] | None = None  # The text to align it with.


@dataclass(frozen=True)
class StoredPasses:
    """A stored label's `sample_id` is only what follows that of its recording."""

    store: LabelStore
    runner: Runner
    second: Runner | None
    options: LabelOptions
    scratch: Path

    def key(self, recording: Recording) -> str:
        longest_s, beams = self.options.max_seconds, self.runner.entry.evaluate.beams
        how = [*recording.lines.items()] if recording.lines else [self.options.languages, beams]
        return fingerprint([self._model, recording.content, longest_s, how])

    def second_key(self, recording: Recording) -> str:
        return fingerprint([self.key(recording), self._second_model])

    def fill(self, recordings: Callable[[], Iterable[Recording]]) -> None:
        self._fill((r for r in recordings() if not r.lines), self.key, self._label)
        self._fill((r for r in recordings() if r.lines), self.key, self._align)
        if self.second:
            self._fill((r for r in recordings() if not r.lines), self.second_key, self._hear_again)

    @cached_property
    def _model(self) -> str:
        return _fingerprint(self.runner)

    @cached_property
    def _second_model(self) -> str | None:
        return _fingerprint(self.second) if self.second else None

    def _fill(
        self,
        recordings: Iterable[Recording],
        key: Callable[[Recording], str],
        run: Callable[[list[Recording]], Iterable[Any]],
    ) -> None:
        train = self.runner.entry.train
        new = (recording for recording in recordings if key(recording) not in self.store)
        group_s = _GROUP_S * train.processes * train.nodes
        for group in in_groups(new, group_s, lambda one: int(one.utterance.duration_s) + 1):
            self.store.update([*zip(map(key, group), run(group), strict=True)])

    def _label(self, group: list[Recording]) -> Iterator[list[Label]]:
        nameless = [replace(recording.utterance, sample_id="") for recording in group]
        found = label_recordings(self.runner, nameless, self.options, self.scratch / "labelling")
        for _, blocks in groupby(found, lambda result: result[0].row):
            yield [label for _, labels in blocks for label in labels]

    def _align(self, group: list[Recording]) -> Iterator[list[Label]]:
        blocks = [block for recording in group for block in blocks_of(recording.utterance)]
        found = run_pass(self.runner, blocks, FrameTask(), self.scratch / "aligning")
        by_row = groupby(found, lambda result: result[0].row)
        for recording, (_, results) in zip(group, by_row, strict=True):
            audio, lines = recording.utterance, recording.lines or {}
            records = (records[0] for _, records in results)
            try:
                frames = Frames.join(records, audio.duration_s, audio.language)
            except AudioError as error:
                yield [whole(audio, reason=error.reason, detail=str(error))]
                continue
            phrases = [*phrases_of(lines, audio.language)]
            limits = Limits(max_seconds=self.options.max_seconds)
            cuts = cut(frames, phrases, audio.duration_s, limits)
            yield [_aligned(as_row(one, lines), one.reason, audio) for one in cuts]

    def _hear_again(self, group: list[Recording]) -> Iterator[list[str]]:
        """The second model's text for each label that has no reason."""
        assert self.second
        segments = [
            [_segment(one.utterance, label) for label in labels if not label.get("reason")]
            for one in group
            for labels in [self.store[self.key(one)]]
        ]
        rows = [segment for some in segments for segment in some]
        heard = iter(decode(self.second, {"": rows}, self.scratch / "second")[""])
        return ([one.text for one in islice(heard, len(some))] for some in segments)


def whole(recording: Utterance, **about: Any) -> Label:
    span = {"start_s": recording.start_s, "duration_s": recording.duration_s}
    return {"sample_id": "", **span, **about}


def _fingerprint(runner: Runner) -> str:
    """Of the model alone: no entry's batch size has an archive labelled again."""
    alone = Runner.open(str(runner.folder), runner.model.recipe, terms=runner.terms)
    return fingerprint([STAGE_VERSIONS["label"], alone.fingerprint()])


def _segment(recording: Utterance, label: Label) -> Utterance:
    own = {key: label[key] for key in ("language", "transcript", "start_s", "duration_s")}
    return replace(recording, **own)


def _aligned(row: Label, reason: str | None, recording: Utterance) -> Label:
    row |= {"sample_id": "", "language": recording.language, "reason": reason}
    if "start_s" in row:
        row["sample_id"] = f"-{round(1000 * row['start_s']):08}"
        row["start_s"] = round((recording.start_s or 0.0) + row["start_s"], 6)
    return row
