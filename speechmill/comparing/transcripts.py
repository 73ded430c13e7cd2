"""Has each model transcribe the test rows. A model that fails is named, and the others go on."""

import gc
import re
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from platformdirs import user_cache_path

from speechmill.base.errors import Unavailable, UserError
from speechmill.base.files import remove
from speechmill.base.progress import note
from speechmill.comparing.candidates import Candidate
from speechmill.corpus.rows import Rows, take
from speechmill.corpus.store import Utterance
from speechmill.corpus.trained import trained_on
from speechmill.evaluation.decoding import Hypothesis
from speechmill.inference.runner import Runner
from speechmill.inference.text_cache import TextCache
from speechmill.modeling.language_detection import script_of
from speechmill.params.entry import EvaluateSettings
from speechmill.text.terms import Terms

_WEIGHTS = ("*.safetensors", "*.onnx*", "*.nemo", "*.bin", "*")  # The first kind that it has.
_CHARS_SAMPLED = 200  # Of each text, for its script.


@dataclass(frozen=True)
class Transcripts:
    name: str
    size_bytes: int
    by_row: dict[int, Hypothesis]  # Without the clips that do not decode, or that it trained on.
    trained_rows: set[int]
    lacks: set[str]  # Languages.


def transcribe_all(
    candidates: Sequence[Candidate],
    rows: Rows,
    settings: EvaluateSettings,
    processes: int,
    terms: Terms,
    scratch: Path,
) -> tuple[list[Transcripts], dict[str, str]]:
    """Also returns, for each model that failed, why."""
    found, failed = [], {}
    with closing(TextCache(user_cache_path("speechmill") / "compared.sqlite")) as cache:
        for number, (name, fetch) in enumerate(candidates):
            runner, copy = None, scratch / "model"
            try:
                remove(copy)
                runner = Runner.open(
                    str(fetch(copy)), evaluate=settings, processes=processes, terms=terms
                )
                found.append(_transcribe(name, runner, rows, cache, scratch / f"decoded-{number}"))
            except (Exception, SystemExit) as error:  # Whatever a library raises for its files.
                if runner and isinstance(error, Unavailable):  # The audio, and so no model's fault.
                    raise
                cause = str(error) if isinstance(error, UserError | SystemExit) else repr(error)
                failed[name] = _for_reader(cause.replace(str(copy), name))
                note(f"warning: {name} is not ranked. {failed[name]}")
            remove(copy)
            gc.collect()  # Before the next model is loaded.
    return found, failed


def _for_reader(cause: str) -> str:
    """Without a hub model's place on this machine, or an option that only other commands have."""
    cause = re.sub(r"\S*/models--(\S+?)--(\S+?)/snapshots/\w+", r"\1/\2", cause)
    return cause.removeprefix("error: ").removesuffix(" Give --recipe.")


def _transcribe(
    name: str, runner: Runner, rows: Rows, cache: TextCache, folder: Path
) -> Transcripts:
    runner.model.require_recogniser()
    is_trained = trained_on(runner.folder, rows)
    if is_trained.all():
        raise UserError("It was trained on the audio of every row.")
    fair = take(rows, np.flatnonzero(~is_trained))
    texts = cache.transcribe(runner, {"": fair}, folder, who=name, try_languages=True)[""]
    by_row = {row: Hypothesis(text, seconds=texts.seconds(row)) for row, text in texts.items()}
    lacks = {*texts.lacks} | (set() if runner.model.info else _never_written(fair, by_row))
    trained = {*rows.numbers[is_trained].tolist()}
    return Transcripts(name, _size_bytes(runner.folder), by_row, trained, lacks)


def _never_written(rows: Sequence[Utterance], by_row: dict[int, Hypothesis]) -> set[str]:
    """A model from elsewhere may accept any language, and then write no text in its script."""
    tried, written = set[str](), set[str]()
    for utterance in rows:
        if utterance.language not in written and (hypothesis := by_row.get(utterance.row)):
            texts = utterance.transcript, hypothesis.text
            expected, found = (script_of(text[:_CHARS_SAMPLED]) for text in texts)
            if expected and found:
                (written if found == expected else tried).add(utterance.language)
    return tried - written


def _size_bytes(model: Path) -> int:
    kinds = ([file for file in model.rglob(kind) if file.is_file()] for kind in _WEIGHTS)
    return sum(file.stat().st_size for file in next(filter(None, kinds), [model]))
