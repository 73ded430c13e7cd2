"""Gives the gate what it needs: the new model's hypotheses, and the live one's on the same rows."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from speechmill.base.errors import Unavailable, UserError
from speechmill.base.files import read_json, remove
from speechmill.base.paths import CACHE, CORPUS, ROOT, ModelPaths
from speechmill.corpus.rows import Rows, take
from speechmill.corpus.settings import MAIN_TEST_SET
from speechmill.corpus.store import Corpus, Utterance
from speechmill.corpus.trained import trained_on
from speechmill.evaluation.recognition.no_speech import write_no_speech
from speechmill.evaluation.reports.results import FINDINGS, read_rows
from speechmill.evaluation.synthesis.prompts import read_prompts
from speechmill.inference.decode import SCRATCH
from speechmill.inference.passes import resumable
from speechmill.inference.runner import Runner
from speechmill.inference.text_cache import TextCache, Texts
from speechmill.modeling.exports import ExportInfo
from speechmill.modeling.judge import describe_judge, fetch_judge
from speechmill.params.config import Params
from speechmill.release import catalog
from speechmill.release.catalog import Verdict
from speechmill.release.gate import Live, NoSpeech, apply_gate
from speechmill.release.paired import Row
from speechmill.release.pull import pull
from speechmill.release.store import Store
from speechmill.text.writing.accepted import lists_spellings

_IDS_SHOWN = 5
_COPY = re.compile(r"v\d+-[0-9a-f]+(\.sqlite(-wal|-shm|-journal)?)?")  # A release, or its texts.
_NO_SPEECH = "no speech"  # A test set's name has no space.


@dataclass(frozen=True)
class _LiveTexts:
    by_set: Mapping[str, Texts] = field(default_factory=dict)
    no_speech: NoSpeech | None = None
    notes: Sequence[str] = ()  # On the rows that are left out.


def compare_with_live(store: Store, params: Params, name: str, version: str | None) -> Verdict:
    paths, gate = ModelPaths(name), params.publish.gate
    export, scores = ExportInfo.load(paths.export), _by_test_set(read_json(paths.metrics))
    scored = read_json(paths.evaluation / FINDINGS)
    if (scored["run"], scored["step"]) != (export.fingerprint, export.step):
        raise _changed("The export", name)
    live, theirs = None, _LiveTexts()
    if version and (gate.require != "nothing" or gate.keep_languages):
        live = _describe_release(store, name, version)
    with ExitStack() as stack:
        if live and gate.require != "nothing":
            theirs = _transcribe_live(store, params, name, live, stack)
            live = replace(live, no_speech=theirs.no_speech)
        rows = {key: _side_by_side(name, key, theirs.by_set.get(key, {})) for key in scores}
        verdict = apply_gate(
            gate, rows, live, export.languages, export.health, scores[MAIN_TEST_SET], params.scoring
        )
    verdict.notes.extend(theirs.notes)
    return verdict


def _transcribe_live(
    store: Store, params: Params, name: str, live: Live, stack: ExitStack
) -> _LiveTexts:
    """Its stored scores may be of an older test set. The texts last as long as `stack`."""
    entry, scores = params.model(name), _by_test_set(read_json(ModelPaths(name).metrics))
    scratch = stack.enter_context(resumable(SCRATCH / f"publish-{name}"))
    with _blaming_release(name, live.version):
        runner = Runner(_local_copy(store, name, live.version), entry)
    sets, trained = {}, []
    for key in scores:
        rows = _reopen(params, name, key, live, scratch, stack)
        is_trained = trained_on(runner.folder, rows)
        trained += [utterance.sample_id for utterance in take(rows, np.flatnonzero(is_trained))]
        sets[key] = take(rows, np.flatnonzero(~is_trained))
    known, clips, no_speech = [*filter(live.knows, scores[MAIN_TEST_SET]["languages"])], [], None
    if known and params.publish.gate.no_speech_margin is not None and not entry.evaluate.asr:
        clips = write_no_speech(known, scratch)
    cache = stack.enter_context(closing(TextCache(Path(f"{runner.folder}.sqlite"))))
    with _blaming_release(name, live.version):
        who, wanted = f"the live release, {live.version}", sets | {_NO_SPEECH: clips}
        texts = cache.transcribe(runner, wanted, scratch / "live", who=who)
    if clips:
        new, who = Runner(ModelPaths(name).export, entry), "the new model for silence and noise"
        ours = cache.transcribe(new, {_NO_SPEECH: clips}, scratch / "new", who=who)[_NO_SPEECH]
        no_speech = NoSpeech(len(clips), _with_words(ours), _with_words(texts[_NO_SPEECH]))
    lost = [
        utterance.sample_id
        for key, rows in sets.items()
        if len(texts[key]) < len(rows)
        for utterance in rows
        if utterance.row not in texts[key]
    ]
    notes = [*_left_out("Test rows that a model was trained on", "trained_on", scores, trained)]
    if not entry.evaluate.asr:  # Speech is made from the text alone.
        notes += _left_out("Clips that do not decode", "unreadable", scores, lost)
    return _LiveTexts(texts, no_speech, notes)


def _changed(what: str, name: str) -> UserError:
    return UserError(f"{what} changed after `evaluate`. Run `dvc repro publish@{name}`.")


def _by_test_set(metrics: dict[str, Any]) -> dict[str, dict[str, Any]]:
    return {MAIN_TEST_SET: metrics, **metrics.get("test_sets", {})}


def _describe_release(store: Store, name: str, version: str) -> Live:
    manifest, _ = catalog.read_manifest(store, name, version)
    tested = {
        key: {code: row["utterances"] for code, row in scores.get("languages", {}).items()}
        for key, scores in _by_test_set(manifest.metrics).items()
    }
    return Live(version, manifest.lineage.get("languages") or (), tested, metrics=manifest.metrics)


def _evaluated(name: str, test_set: str, *columns: str) -> Iterator[dict[str, Any]]:
    for block in read_rows(ModelPaths(name).evaluation, test_set, ["row", "language", *columns]):
        yield from block.to_pylist()


def _side_by_side(name: str, test_set: str, theirs: Mapping[int, str]) -> Iterator[Row]:
    for row in _evaluated(name, test_set, "reference", "hypothesis", "speaker"):
        yield Row(live=theirs.get(row.pop("row")), **row)


def _reopen(
    params: Params, name: str, test_set: str, live: Live, scratch: Path, stack: ExitStack
) -> Sequence[Utterance]:
    """The utterances that `evaluate` scored, in the languages that the live model knows."""

    def shared(*columns: str) -> Iterator[dict[str, Any]]:
        return (row for row in _evaluated(name, test_set, *columns) if live.knows(row["language"]))

    settings = params.model(name).evaluate
    numbers = np.fromiter((row["row"] for row in shared()), np.int64)
    if test_set == MAIN_TEST_SET:
        corpus = Corpus.open(CORPUS, root=ROOT, cache=CACHE)
    elif test_set in params.corpus.test_sets:
        from speechmill.corpus.extra_sets import open_test_rows  # Polars is slow to import.

        rules, place = params.corpus.for_test_set(test_set), f"corpus.test_sets.{test_set}"
        corpus = stack.enter_context(open_test_rows(rules, place, ROOT, scratch, None)).corpus
    else:
        raise _changed("corpus.test_sets", name)
    utterances: Sequence[Utterance] = Rows(corpus, numbers[numbers < len(corpus)])
    if settings.prompts:
        prompts = read_prompts(Path(settings.prompts), corpus.languages)
        utterances = take(prompts, numbers[numbers < len(prompts)])
    if settings.asr:
        fetch_judge(settings)
        before = read_json(ModelPaths(name).metrics)["judge"]["fingerprint"]
        if describe_judge(settings)["fingerprint"] != before:
            raise _changed("The judge", name)
    pairs = zip(utterances, shared("sample_id", "reference"), strict=True)
    if len(utterances) < len(numbers) or any(
        u.sample_id != row["sample_id"]
        or (u.transcript != row["reference"] and not lists_spellings(row["reference"]))
        for u, row in pairs
    ):
        raise _changed("The test set", name)
    return utterances


def _with_words(texts: Texts) -> int:
    return sum(any(map(str.isalnum, text)) for text in texts.values())


def _left_out(what: str, key: str, scores: Mapping[str, Any], live: list[str]) -> Iterator[str]:
    """The rows that `evaluate` left out under this key of its scores, and the live model's."""
    if count := sum(found[key] for found in scores.values()) + len(live):
        ids = [*(one for found in scores.values() for one in found[f"{key}_ids"]), *live]
        shown = ", ".join(map(repr, ids[:_IDS_SHOWN]))
        yield f"{what} are left out for both models: {count:,}, such as {shown}."


@contextmanager
def _blaming_release(name: str, version: str) -> Iterator[None]:
    try:
        yield
    except (Unavailable, MemoryError):
        raise
    except (Exception, SystemExit) as error:  # Whatever a library raises for its files.
        cause = str(error) if isinstance(error, UserError | SystemExit) else repr(error)
        cause = cause.removeprefix("error: ")
        raise UserError(
            f"The live release of {name}, {version}, cannot be scored: {cause.rstrip('.')}. It "
            f"stays live. Mend that, run `speechmill rollback {name}`, or replace it unscored "
            "with publish.gate.require: nothing."
        ) from None


def _local_copy(store: Store, name: str, version: str) -> Path:
    """Kept with its texts until another is live: each new model is held against the same one."""
    copies = CACHE / "live" / name
    folder = copies / version.replace("/", "-")
    for other in copies.glob("*"):
        if _COPY.fullmatch(other.name) and not other.name.startswith(folder.name):
            remove(other)
    if folder.exists():
        try:
            pull(store, name, folder, version)  # Verifies, and fetches only what is missing.
        except Unavailable:
            raise
        except UserError:
            remove(folder)
    if not folder.exists():
        pull(store, name, folder, version)
    return folder
