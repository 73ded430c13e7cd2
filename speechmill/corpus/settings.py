"""The `corpus:` key of `params.yaml`."""

import re
from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from speechmill.base.errors import did_you_mean
from speechmill.base.paths import LABELS
from speechmill.base.settings import Settings, added
from speechmill.corpus.source import AudioSource, Condition, LabelSettings, Source, StageLabels
from speechmill.text.languages import SCRIPTS, Language, Languages

WrongScript = Literal["relabel", "reject", "keep"]

UNDETERMINED = "und"
MAIN_TEST_SET = "test"  # The name of the corpus's own, beside those in `test_sets`.
_NO_DRAW = {"dev_share": 0.0, "test_share": 0.0}
LONGEST_RECORDING_S = 1e7
# On a source that is labelled, a filter on these judges its labels. Any other, its recordings.
_OF_LABELS = ("confidence", "duration_s", "language", "labelled_by", "transcript")


class ExtraLanguage(Settings):
    code: str = Field(pattern=r"^[a-z]{2,8}$")
    name: str = Field(min_length=1)
    script: str
    aliases: tuple[str, ...] = ()

    @field_validator("script")
    @classmethod
    def _known_script(cls, script: str) -> str:
        if script not in SCRIPTS:
            raise ValueError(f'unknown script "{script}"{did_you_mean(script, SCRIPTS)}')
        return script


class CorpusSettings(Settings):
    sources: tuple[Source, ...]
    test_sets: dict[str, Source] = {}
    revision: int = added(0, ge=0)  # Raising it reads the sources anew, past every cache.
    filter: dict[str, Condition] = added({})  # For every source, beside its own.
    decisions: str | None = added(None, min_length=1)  # From the review page: a file or a folder.
    extra_languages: tuple[ExtraLanguage, ...] = ()
    extra_markup: tuple[str, ...] = ()
    keep_markup: tuple[str, ...] = added(())
    wrong_script: WrongScript = "relabel"
    restyle_labels: bool = added(True)  # Write models' labels as people's transcripts are written.
    dev_share: float = Field(0.05, ge=0, lt=0.5)
    test_share: float = Field(0.05, ge=0, lt=0.5)
    split_method: Literal["stored"] = "stored"
    max_held_out: int = added(5000, ge=1)  # Dev rows of one language, and as many test rows.
    redraw: int = Field(0, ge=0)  # Raising it draws the splits anew.
    min_duration_s: float = Field(0.1, ge=0)
    max_duration_s: float = Field(30.0, gt=0)
    min_chars_per_second: float = Field(0.1, ge=0)
    max_chars_per_second: float = Field(60.0, gt=0)
    max_reject_rate: float = Field(0.2, ge=0, le=1)
    decode_check: bool = False
    workers: int | None = Field(None, ge=1)
    dask_address: str | None = None

    @field_validator("sources", mode="before")
    @classmethod
    def _a_list_of_sources(cls, sources: Any) -> Any:
        if not sources or not isinstance(sources, list | tuple):
            raise ValueError('expected a list of one or more sources, each as "- path: ...".')
        return [{"path": source} if isinstance(source, str) else source for source in sources]

    @field_validator("test_sets", mode="before")
    @classmethod
    def _named_sources(cls, sets: Any) -> Any:
        if not isinstance(sets, dict):
            raise ValueError('expected a name for each source, as in "fleurs: {path: ...}".')
        for name in sets:
            if name == MAIN_TEST_SET or not re.fullmatch(r"[A-Za-z0-9][\w-]*", str(name), re.ASCII):
                raise ValueError(
                    f'rename "{name}": use letters, digits, "-" and "_", and not "{MAIN_TEST_SET}".'
                )
        return {name: {"path": s} if isinstance(s, str) else s for name, s in sets.items()}

    @field_validator("extra_markup")
    @classmethod
    def _no_blank_markup(cls, markup: tuple[str, ...]) -> tuple[str, ...]:
        if not all(tag.strip() for tag in markup):
            raise ValueError('a tag is blank. Write each in quotes, as in ["[hum]", "<unk>"].')
        return markup

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        for limit in ("duration_s", "chars_per_second"):
            if getattr(self, f"min_{limit}") >= getattr(self, f"max_{limit}"):
                raise ValueError(f"min_{limit} must be less than max_{limit}.")
        languages = self.language_table()
        for source in (*self.sources, *self.test_sets.values()):
            if source.language is not None and not languages.find(source.language):
                raise ValueError(f"source {source.path}: {languages.unknown(source.language)}")
        for name, source in self.test_sets.items():
            if source.label:
                raise ValueError(f"test set {name}: labels are never references. Remove `label`.")
        return self

    def language_table(self) -> Languages:
        return Languages(Language(**extra.model_dump()) for extra in self.extra_languages)

    def filtered_sources(self) -> list[Source]:
        """Each with `filter` added to its own, which goes first where both name a column.

        In the place of one that is labelled, its labels.
        """
        found = [s.model_copy(update={"filter": self.filter | s.filter}) for s in self.sources]
        for number in self.sources_to_label():
            source, path = found[number], LABELS / str(number) / "manifest.parquet"
            wanted = {key: source.filter[key] for key in source.filter if key in _OF_LABELS}
            found[number] = StageLabels(path=str(path), filter=wanted, weight=source.weight)
        return found

    def sources_to_label(self) -> dict[int, LabelSettings]:
        """By their places in `sources`."""
        return {n: s.label for n, s in enumerate(self.sources) if s.label and s.needs_text}

    def recordings_of(self, number: int) -> AudioSource:
        """A source that is labelled, as the `label` stage reads it."""
        source = self.sources[number]
        wanted = {k: v for k, v in (self.filter | source.filter).items() if k not in _OF_LABELS}
        own = {"filter": wanted, "language": source.language or UNDETERMINED, "weight": 1.0}
        return AudioSource(**dict(source) | own)

    def for_recordings(self, number: int) -> Self:
        """The rules that the `label` stage reads that source by."""
        alone = {"sources": (self.recordings_of(number),), "test_sets": {}, "filter": {}}
        as_given: dict[str, Any] = {"decisions": None, "wrong_script": "keep", **_NO_DRAW}
        limits = {"min_duration_s": 0.1, "max_duration_s": LONGEST_RECORDING_S}
        unchecked = {"max_reject_rate": 1.0, "decode_check": False, "restyle_labels": False}
        return self.model_copy(update=alone | as_given | limits | unchecked)

    def label_inputs(self) -> dict[str, Any]:
        """The settings that can change the output of `label`."""
        unused: Any = {"weight": True, "label": {"ranks_of"}}
        sources = {
            str(number): self.recordings_of(number).model_dump(mode="json", exclude=unused)
            for number in self.sources_to_label()
        }
        shared = {"revision", "extra_languages", "extra_markup", "keep_markup", "max_duration_s"}
        return sources and {"sources": sources, **self.model_dump(mode="json", include=shared)}

    def source_weights(self) -> list[float] | None:
        """None where all are equal."""
        weights = [source.weight for source in self.sources]
        return weights if len({*weights}) > 1 else None

    def is_demo(self) -> bool:
        """Whether this is the synthetic corpus that a project starts with."""
        return [source.path for source in self.sources] == ["demo/manifest.parquet"]

    def for_test_set(self, name: str) -> Self:
        """The same rules for that source alone, but no split is drawn and long recordings stay."""
        alone = {"sources": (self.test_sets[name],), "test_sets": {}}
        all_rows: dict[str, Any] = {"filter": {}, "decisions": None}
        longest = max(self.max_duration_s, 3 * 3600.0)
        return self.model_copy(update={**alone, **all_rows, **_NO_DRAW, "max_duration_s": longest})

    def as_given(self, **rules: Any) -> Self:
        """Every row in its own language and split, and by `rules`, unless the user set the key."""
        as_written = {"wrong_script": "keep", "restyle_labels": False}
        rules = {**as_written, "max_reject_rate": 1.0, **_NO_DRAW, **rules}
        unset = {key: value for key, value in rules.items() if key not in self.model_fields_set}
        return self.model_copy(update=unset)

    def clean_inputs(self) -> dict[str, Any]:
        """The settings that can change the output of `clean`."""
        return self.model_dump(mode="json", include=_CLEAN_KEYS)

    def index_inputs(self) -> dict[str, Any]:
        """The settings that can change the output of `index`, beyond what `clean` wrote."""
        elsewhere = {"test_sets", "workers", "dask_address", "split_method"}
        return self.model_dump(mode="json", exclude=_CLEAN_KEYS - {"revision"} | elsewhere)


_CLEAN_KEYS = {
    "revision",
    "sources",
    "filter",
    "decisions",
    "extra_languages",
    "extra_markup",
    "keep_markup",
    "wrong_script",
    "restyle_labels",
}
