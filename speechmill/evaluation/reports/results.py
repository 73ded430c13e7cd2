"""Writes `data/evaluations/M/`, from which the report is made without the model or the corpus."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import soundfile

from speechmill.audio.reader import AudioError, AudioReader
from speechmill.base.files import write_json
from speechmill.base.markup import as_cell
from speechmill.corpus.settings import MAIN_TEST_SET
from speechmill.corpus.store import Utterance
from speechmill.evaluation.decoding import Hypothesis
from speechmill.evaluation.recognition.assessment import ScoredSet
from speechmill.evaluation.reports.remarks import remarks
from speechmill.evaluation.scoring import in_blocks
from speechmill.evaluation.synthesis.spoken import ScoredSynthesis

FORMAT_VERSION = 1
FINDINGS, UTTERANCES, SAMPLES = "findings.json", "utterances.parquet", "samples"
_CONFUSIONS, _WORST = 10, 10
_SLICES_PRINTED = 12
_PLAYED_RATE, _PLAYED_S = 16_000, 30
_TABLES = ("references", "hypotheses", "speakers")
_BREAKS = re.compile("[\t-\r\x1c-\x1e\x85\u2028\u2029]")  # What ends a cell or a line.
_SCHEMA = pa.schema(
    {
        "test_set": pa.string(),
        "row": pa.int64(),  # In the corpus, or in its extra test set.
        "sample_id": pa.string(),
        "language": pa.string(),
        "speaker": pa.string(),
        "reference": pa.string(),
        "hypothesis": pa.string(),
        "errors": pa.int64(),  # Of normalised words.
        "words": pa.int64(),
    },
    metadata={"format_version": str(FORMAT_VERSION)},
)


def write_results(
    sets: Mapping[str, ScoredSet], about: Mapping[str, Any], out: Path
) -> dict[str, Any]:
    """Returns the scores of the main test set, with any others under `test_sets`."""
    with pq.ParquetWriter(out / UTTERANCES, _SCHEMA) as table:
        findings = {name: _write_set(name, scored, out, table) for name, scored in sets.items()}
    write_json(out / FINDINGS, {"format_version": FORMAT_VERSION, **about, "test_sets": findings})
    scores = {name: found["scores"] for name, found in findings.items()}
    main = scores.pop(MAIN_TEST_SET)
    return {**main, "test_sets": scores} if scores else main


def result_names(*, spoken: bool) -> list[str]:
    """What `write_results` may write for a lone test set with no base. The findings come first."""
    audio = [SAMPLES] if spoken else [f"worst-{place + 1}.mp3" for place in range(_WORST)]
    return [FINDINGS, UTTERANCES, *(f"{name}.tsv" for name in _TABLES), *audio]


def format_scores(scores: Mapping[str, Any], name: str) -> str:
    """`name` is for the main test set."""
    lines = []
    for key, row in {name: scores, **scores.get("test_sets", {})}.items():
        lines.append(f"{key} {_rates(row)}")
        lines += (f"  {remark}" for remark in (*remarks(row), *_slices(row)))
    if "judge" in scores:
        withheld = scores.get("text_withheld")
        lines.append(
            f"The judge's WER on the real recordings is {scores['floor']['wer']:.1%}"
            + (f", and with the text withheld {withheld['wer']:.1%}" if withheld else "")
            + f". Silent: {scores['silent']}; garbled: {scores['garbled']}."
        )
        lines += (
            "{} is {spoken:.2f}, and the recordings' {recorded:.2f}.".format(title, **scores[key])
            for key, title in (("quality", "Predicted quality"), ("likeness", "Likeness"))
            if key in scores
        )
    return "\n".join(lines)


def _rates(row: Mapping[str, Any]) -> str:
    low, high = row["wer_interval"]
    return f"WER {row['wer']:.1%} ({low:.1%} to {high:.1%}), CER {row['cer']:.1%}"


def _slices(scores: Mapping[str, Any]) -> Iterator[str]:
    for column, rows in scores.get("slices", {}).items():
        for value, row in [*rows.items()][:_SLICES_PRINTED]:
            shown = value if value.isprintable() else repr(value)
            yield f"{column} {shown}: {_rates(row)}, on {row['utterances']:,} utterances"
        if len(rows) > _SLICES_PRINTED:
            yield f"{column} has {len(rows) - _SLICES_PRINTED} more values, in the report."


def _write_set(name: str, scored: ScoredSet, out: Path, table: pq.ParquetWriter) -> dict[str, Any]:
    folder = out if name == MAIN_TEST_SET else out / name
    folder.mkdir(exist_ok=True)
    _write_rows(name, scored, folder, table)
    found = {
        "scores": scored.scores(),
        "confusions": scored.confusions(_CONFUSIONS),
        "left_out": [*scored.unreadable, *scored.trained_ids],
    }
    if isinstance(scored, ScoredSynthesis):
        return {**found, "samples": scored.write_samples(out / SAMPLES)}
    return {**found, "worst": _write_worst(scored, folder, out)}


def _write_rows(name: str, scored: ScoredSet, folder: Path, table: pq.ParquetWriter) -> None:
    base = scored.base.texts if scored.base else {}
    tables = (*_TABLES, "base_hypotheses") if base else _TABLES
    ids, start = _TableIds(scored.utterances), 0
    with ExitStack() as stack:
        files = [
            stack.enter_context((folder / f"{file}.tsv").open("w", encoding="utf-8"))
            for file in tables
        ]
        for block in in_blocks(zip(scored.utterances, scored.hypotheses, strict=True)):
            for utterance, hypothesis in block:
                key = ids.of(utterance.sample_id)
                cells: list[str | None] = [utterance.transcript, hypothesis.text]
                cells.append(utterance.speaker or key)
                if base:
                    cells.append(base.get(utterance.row))
                for file, text in zip(files, cells, strict=True):
                    if text is not None:
                        file.write(f"{as_cell(key)}\t{as_cell(_BREAKS.sub(' ', text))}\n")
            table.write_table(_table(name, scored, block, slice(start, start + len(block))))
            start += len(block)


class _TableIds:
    """Tabs and line breaks are written as `\\t` and `\\n`, and the ids stay distinct."""

    def __init__(self, utterances: Sequence[Utterance]) -> None:
        self._utterances = utterances

    @cached_property
    def _taken(self) -> set[str]:
        return {u.sample_id for u in self._utterances if "\\" in u.sample_id}

    def of(self, sample_id: str) -> str:
        key = _BREAKS.sub(lambda found: found[0].encode("unicode_escape").decode(), sample_id)
        if key != sample_id:
            while key in self._taken:
                key += "'"
            self._taken.add(key)
        return key


def _write_worst(scored: ScoredSet, folder: Path, out: Path) -> list[dict[str, Any]]:
    utterances, reader, worst = scored.utterances, AudioReader(_PLAYED_RATE), []
    for place, at in enumerate(scored.worst(_WORST), 1):
        audio = None
        with suppress(AudioError):  # It has been scored, and only cannot be played.
            samples = reader.read(*utterances[at].clip)[: _PLAYED_RATE * _PLAYED_S]
            audio = (folder / f"worst-{place}.mp3").relative_to(out).as_posix()
            soundfile.write(out / audio, samples.clip(-1, 1), _PLAYED_RATE)
        worst.append(
            {
                "sample_id": utterances[at].sample_id,
                "language": utterances[at].language,
                "errors": int(scored.counts.word_errors[at]),
                "words": int(scored.counts.words[at]),
                "aligned": scored.aligned(at),
                "audio": audio,
            }
        )
    return worst


def _table(
    name: str, scored: ScoredSet, block: list[tuple[Utterance, Hypothesis]], place: slice
) -> pa.Table:
    kept = ("row", "sample_id", "language", "speaker")
    columns = {
        "test_set": [name] * len(block),
        **{column: [getattr(utterance, column) for utterance, _ in block] for column in kept},
        "reference": [utterance.transcript for utterance, _ in block],
        "hypothesis": [hypothesis.text for _, hypothesis in block],
        "errors": scored.counts.word_errors[place],
        "words": scored.counts.words[place],
    }
    return pa.table(columns, schema=_SCHEMA)


def read_rows(evaluation: Path, test_set: str, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
    """Of `utterances.parquet`, a block at a time."""
    with pq.ParquetFile(evaluation / UTTERANCES, pre_buffer=False) as file:
        for block in file.iter_batches(16_384, columns=["test_set", *columns], use_threads=False):
            yield block.filter(pc.equal(block["test_set"], test_set)).select([*columns])
