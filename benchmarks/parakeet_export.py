"""Whether a `parakeet` export writes the same in stock NeMo and in stock transformers.

`python -m benchmarks.parakeet_export PROJECT`, on a project that `benchmarks.real_speech --keep`
left. It takes clips from all over the test split.
"""

import argparse
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.real_speech import NAME, open_corpus
from speechmill.audio.reader import AudioReader
from speechmill.corpus.sampling import evenly


def by_transformers(export: Path, clips: list[np.ndarray]) -> list[str]:
    from transformers import AutoProcessor, ParakeetForTDT

    model: Any = ParakeetForTDT.from_pretrained(export)
    processor, texts = AutoProcessor.from_pretrained(export), []
    for start in range(0, len(clips), 8):
        written = model.generate(**processor(clips[start : start + 8], sampling_rate=16_000))
        texts += processor.batch_decode(written.sequences, skip_special_tokens=True)
    return texts


def by_nemo(export: Path, clips: list[np.ndarray]) -> list[str]:
    from nemo.collections.asr.models import ASRModel

    model = ASRModel.restore_from(str(export / "model.nemo"))
    return [hypothesis.text for hypothesis in model.transcribe(clips, batch_size=8, verbose=False)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("project", type=Path)
    parser.add_argument("--clips", type=int, default=48)
    args = parser.parse_args()
    corpus, export = open_corpus(args.project), args.project / "data/models" / NAME
    utterances = corpus.utterances(evenly(corpus.rows("test"), args.clips))
    clips = sorted((AudioReader(16_000).read(*u.clip) for u in utterances), key=len)
    pairs = [*zip(by_transformers(export, clips), by_nemo(export, clips), strict=True)]
    different = [pair for pair in pairs if pair[0] != pair[1]]
    print(f"{len(pairs) - len(different)} of {len(pairs)} transcripts are the same.", *different)


if __name__ == "__main__":
    main()
