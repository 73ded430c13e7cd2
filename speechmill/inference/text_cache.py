"""Keeps what a model wrote for each test utterance, so that it decodes none twice."""

import hashlib
import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from pathlib import Path

import numpy as np

from speechmill.audio.clip import AudioError, OpenFile
from speechmill.base.errors import Unavailable, UserError
from speechmill.base.files import fingerprint, remove
from speechmill.base.progress import note
from speechmill.base.versions import STAGE_VERSIONS
from speechmill.corpus.rows import take
from speechmill.corpus.store import Utterance
from speechmill.evaluation.decoding import Hypothesis
from speechmill.evaluation.recognition.outage import outage
from speechmill.evaluation.synthesis.roundtrip import DecodeRequest
from speechmill.inference.decode import decode, speak_and_judge
from speechmill.inference.runner import Runner
from speechmill.modeling.judge import describe_judge

_FORMAT_VERSION = 3  # Part of every key, so raising it has every model decode anew.
_BLOCK_BYTES = 1 << 22
_CLIP = np.dtype([("row", "i8"), ("key", "i8")])


class Texts(Mapping[int, str]):
    """By row. A clip that does not decode has none, nor has one in a language of `lacks`."""

    def __init__(self, cache: "TextCache", rows: Sequence[Utterance], clips: np.ndarray) -> None:
        has_text, lacks = np.zeros((2, len(clips)), bool)
        for at, key in enumerate(clips["key"]):
            if found := cache.find(key):
                (lacks if found[0] is None else has_text)[at] = True
        self.lacks = sorted({utterance.language for utterance in take(rows, np.flatnonzero(lacks))})
        known = np.sort(clips[has_text], order="row")
        self._cache, self._rows, self._keys = cache, known["row"].copy(), known["key"].copy()

    def __len__(self) -> int:
        return len(self._rows)

    def __iter__(self) -> Iterator[int]:
        return map(int, self._rows)

    def __getitem__(self, row: int) -> str:
        at = self._rows.searchsorted(row)
        found = at < len(self) and self._rows[at] == row and self._cache.find(self._keys[at])
        if not found or found[0] is None:
            raise KeyError(row)
        return found[0]

    def seconds(self, row: int) -> float:
        """Its share of the time in the model, when it was decoded."""
        return self._cache.seconds(self._keys[self._rows.searchsorted(row)])


class TextCache:
    """A text's key is a hash of the model, the decoding settings and the utterance's content."""

    def __init__(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            self._open(path)
        except sqlite3.OperationalError as error:
            raise Unavailable(f"{path}: {error}.") from None
        except sqlite3.DatabaseError:  # Damaged: it is made again.
            remove(path)
            self._open(path)

    def _open(self, path: Path) -> None:
        self._database = sqlite3.connect(path, timeout=600)
        self._database.execute("CREATE TABLE IF NOT EXISTS texts (key INTEGER PRIMARY KEY, text)")
        self._database.execute(
            "CREATE TABLE IF NOT EXISTS times (key INTEGER PRIMARY KEY, seconds)"
        )
        if self._database.execute("PRAGMA quick_check").fetchone() != ("ok",):
            raise sqlite3.DatabaseError

    def close(self) -> None:
        self._database.close()

    def find(self, key: int) -> tuple[str | None] | None:
        """The text is None where the model lacks the language."""
        found = self._database.execute("SELECT text FROM texts WHERE key = ?", (int(key),))
        return found.fetchone()

    def seconds(self, key: int) -> float:
        found = self._database.execute("SELECT seconds FROM times WHERE key = ?", (int(key),))
        return (found.fetchone() or (0.0,))[0]

    def _add(self, key: int, hypothesis: Hypothesis) -> None:
        if not hypothesis.unreadable:
            text = None if hypothesis.unknown_language else hypothesis.text
            for table, value in (("texts", text), ("times", hypothesis.seconds)):
                self._database.execute(f"REPLACE INTO {table} VALUES (?, ?)", (int(key), value))

    def transcribe(
        self,
        runner: Runner,
        sets: Mapping[str, Sequence[Utterance]],
        folder: Path,
        *,
        who: str,
        try_languages: bool = False,
    ) -> dict[str, Texts]:
        """By test set. The model is loaded only if a text is missing.

        For a model that speaks, the texts are its judge's. `folder` is as for `decode`.
        """
        settings = runner.entry.evaluate
        decisive = [_FORMAT_VERSION, STAGE_VERSIONS["evaluate"], runner.fingerprint()]
        speech = settings.asr and [describe_judge(settings), repr(settings.sampling())]
        model = fingerprint([*decisive, settings.beams, speech])
        clips = {
            name: np.fromiter(_keys(model, rows, spoken=bool(speech)), _CLIP, len(rows))
            for name, rows in sets.items()
        }
        places = {
            name: np.flatnonzero(np.fromiter((not self.find(key) for key in found["key"]), bool))
            for name, found in clips.items()
        }
        if missing := {name: take(sets[name], at) for name, at in places.items() if len(at)}:
            note(f"Scoring {who}, on {sum(map(len, missing.values())):,} utterances.")
            if speech:
                decoded = {
                    name: speak_and_judge(runner, [*map(DecodeRequest, rows)], folder)
                    for name, rows in missing.items()
                }
            else:
                decoded = decode(runner, missing, folder, try_languages=try_languages)
            with self._database:
                for name, hypotheses in decoded.items():
                    for pair in zip(clips[name]["key"][places[name]], hypotheses, strict=True):
                        self._add(*pair)
        return {name: Texts(self, rows, clips[name]) for name, rows in sets.items()}


def _keys(model: str, rows: Sequence[Utterance], *, spoken: bool) -> Iterator[tuple[int, int]]:
    """Each row with its key. No path is part of it, since audio may move."""
    opened = lru_cache(64)(OpenFile)

    @lru_cache(4096)  # Segments share their recording.
    def hash_clip(path: Path, offset: int, size: int) -> str:
        digest = hashlib.sha256()
        try:
            clip = opened(path).clip(offset, size)
            for start in range(0, clip.size, _BLOCK_BYTES):
                digest.update(clip.read(start, _BLOCK_BYTES))
        except (OSError, AudioError) as error:
            cause = error.strerror if isinstance(error, OSError) else error
            raise outage(UserError(f"{path}: {cause}.")) from None
        return digest.hexdigest()

    for u in rows:
        if spoken:  # The id seeds the speech.
            content: list[object] = [u.sample_id, u.transcript, u.speaker]
        else:
            audio = hash_clip(u.audio_path, u.audio_offset, u.audio_size)
            content = [audio, u.start_s, u.duration_s, u.channel, bool(u.transcript)]
        yield u.row, int(fingerprint([model, u.language, content]), 16) >> 1  # SQLite's are signed.
