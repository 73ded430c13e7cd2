"""What a list of terms mends, breaks and costs: `python -m benchmarks.terms MODEL...`.

Needs SPEECHMILL_TEST_DATA. The long list adds words that are never said to LibriSpeech's own. Each
batch is encoded once, and a row's time is that of encoding plus its own decoding.
"""

import argparse
import os
import random
import re
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import soundfile

from benchmarks.converted_speed import saved_clips
from benchmarks.measure import print_table
from speechmill.base.progress import note
from speechmill.evaluation.errors.listed_words import count_listed, listed_rates
from speechmill.evaluation.scoring import compared, count_errors
from speechmill.modeling.opening import open_model
from speechmill.text.terms import Terms, joined, read_terms

_LONG_LIST, _BEAMS = 10_000, 4


class EncodingOnce:
    """Stands in for a network's encoder. `saved_s` is the CPU time that it has spared."""

    def __init__(self, encode: Any) -> None:
        self._encode, self._found, self.saved_s = encode, dict[int, Any](), 0.0

    def __call__(self, waveforms: Sequence[np.ndarray]) -> Any:
        key, started = hash(b"".join(wave.tobytes() for wave in waveforms)), time.process_time()
        if key in self._found:
            self.saved_s += self._found[key][1]
        else:
            self._found[key] = self._encode(waveforms), time.process_time() - started
        return self._found[key][0]


def long_list(terms: Terms, texts: Sequence[str], data: Path) -> Terms:
    files = [*data.glob("wer/*.tsv"), *data.glob("earnings/*.tsv")]
    words = {word for file in files for word in re.findall("[a-z']{4,}", file.read_text().lower())}
    others = sorted(words - {*terms, *" ".join(texts).lower().split()})
    return joined(terms, (*random.Random(0).sample(others, _LONG_LIST - len(terms)),))


def measure(
    name: str, clips: Sequence[np.ndarray], texts: Sequence[str], terms: Terms, many: Terms
) -> Iterator[list[str]]:
    model, codes = open_model(name).recogniser("cpu"), ["en"] * len(clips)
    method = "log_probabilities" if model.alphabet else "encode"
    setattr(model.network, method, once := EncodingOnce(getattr(model.network, method)))
    searches = {
        "None": model,
        f"{len(terms):,}": model.with_terms(terms),
        f"{len(many):,}": model.with_terms(many),
        # A CTC model has no beam search without a list, so it gets one that is never said.
        "None, the same search": (
            model.with_terms(("zzzz",)) if model.alphabet else replace(model, beams=_BEAMS)
        ),
    }
    for label, search in searches.items():
        once.saved_s, started = 0.0, time.process_time()
        written = [found.text for found in search.transcribe(clips, codes)]
        seconds = time.process_time() - started + once.saved_s
        pairs = compared(texts, written, codes)
        rates = listed_rates(count_listed(*pairs, codes, terms), count_errors(*pairs).summary())
        cells = ("{errors} of {words}, {wer:.1%}".format_map(r) for r in rates["terms"].values())
        row = [name, label, *cells, f"{seconds:.0f}"]
        note(", ".join(row))
        yield row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+")
    names, data = parser.parse_args().models, Path(os.environ["SPEECHMILL_TEST_DATA"])
    with (
        TemporaryDirectory() as scratch,
        saved_clips(str(data / "librispeech"), "en", None, Path(scratch)) as (rows, files),
    ):
        clips = [soundfile.read(file, dtype="float32")[0] for file in files]
        texts, terms = [row.transcript for row in rows], read_terms(data / "terms/librispeech.txt")
    many = long_list(terms, texts, data)
    header = ["Model", "Terms", "Errors on listed words", "On others", "CPU seconds"]
    for name in names:
        print_table(header, [*measure(name, clips, texts, terms, many)])


if __name__ == "__main__":
    main()
