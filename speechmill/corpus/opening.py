"""Cleans and indexes a source into a scratch folder, for a model to be run over it."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from speechmill.base.errors import UserError
from speechmill.base.files import fingerprint, remove
from speechmill.corpus.cleaning.clean import clean
from speechmill.corpus.indexing.index import index
from speechmill.corpus.reports.report import CorpusRefused
from speechmill.corpus.settings import UNDETERMINED, CorpusSettings, ExtraLanguage
from speechmill.corpus.source import AudioSource
from speechmill.corpus.store import Corpus


@dataclass(frozen=True)
class OpenSource:
    corpus: Corpus
    cleaned: Path  # What `clean` wrote.
    folder: Path  # What `index` wrote: `kept/`, `rejected/` and the report.
    report: dict[str, Any]
    look: str  # A sentence on how to see the rejected rows.

    @property
    def reasons(self) -> str:
        return ", ".join(f"{n:,} {reason}" for reason, n in self.report["by_reason"].items())


@contextmanager
def open_source(
    settings: CorpusSettings,
    where: str,
    root: Path,
    scratch: Path,
    *,
    needs_text: bool = True,
    cache: Path | None = None,
) -> Iterator[OpenSource]:
    """`where` names the source in messages. No other process may be using `scratch`.

    Its place there is always the same, so that a pass over embedded audio can be resumed. Without
    `needs_text`, a row may have an empty transcript, and one with no language gets `UNDETERMINED`.
    `cache` keeps the clips' measurements for the next time.
    """
    settings = settings if needs_text else _for_audio_alone(settings)
    cleaned = cleaned_folder(where, scratch)
    home, folder = cleaned.parent, cleaned.with_name("corpus")
    look = f"For the rows, run `speechmill check {settings.sources[0].path} --out checked`."
    look *= needs_text  # `check` would only say that they have none.
    remove(home)
    try:
        folder.mkdir(parents=True)
        clean(settings, root, cleaned)
        try:
            report = index(cleaned, settings, root, folder, cache=cache)
        except CorpusRefused as error:
            raise UserError(f"{where}: {error} {look}".rstrip()) from None
        yield OpenSource(Corpus.open(folder, root=root, cache=home), cleaned, folder, report, look)
    finally:
        remove(home)


def cleaned_folder(where: str, scratch: Path) -> Path:
    """What `clean` wrote for a source, while `open_source` has it open."""
    return scratch / f"source-{fingerprint(where)}" / "cleaned"


def _for_audio_alone(settings: CorpusSettings) -> CorpusSettings:
    unknown = ExtraLanguage(code=UNDETERMINED, name="Undetermined", script="Other")
    sources = tuple(
        AudioSource(**dict(source) | {"language": source.language or UNDETERMINED})
        for source in settings.sources
    )
    changes = {"sources": sources, "extra_languages": (*settings.extra_languages, unknown)}
    any_pace = {"min_chars_per_second": 0.0, "max_chars_per_second": math.inf}
    return settings.model_copy(update=changes | any_pace)
