"""`diffusion` `tiny` on a corpus of many speakers: is it understood, and is it who was asked for?

`python -m benchmarks.speakers $SPEECHMILL_TEST_DATA/msc/manifest.parquet --keep FOLDER` trains a
`ctc` judge, unless `--judge` names one, and then the voice. The speaker with the most audio says
every test sentence. The five with the most each say 20, and a speaker model picks among those five.
"""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import soxr

import speechmill
from benchmarks.measure import print_table
from benchmarks.real_speech import NAME, cpu_minutes, open_corpus, write_project
from speechmill.audio.reader import AudioReader
from speechmill.corpus.store import Utterance
from speechmill.evaluation.synthesis.likeness import embed_voice

SPEAKERS, SENTENCES, RATE = 5, 20, 16_000


def train(root: Path, source: Path, entry: dict[str, Any]) -> Path:
    write_project(root, {"sources": [{"path": str(source.resolve())}]}, entry)
    print(f"{entry['recipe']} took {cpu_minutes(root, 'train'):.1f} CPU minutes.")
    return root / "data/models" / NAME


def report(root: Path, export: Path, judge_folder: Path) -> None:
    voice, judge, corpus = speechmill.load(export), speechmill.load(judge_folder), open_corpus(root)
    learnt, test = (corpus.utterances(corpus.rows(split)) for split in ("train", "test"))
    seen, reader = {row.transcript for row in learnt}, AudioReader(RATE)
    test = [row for row in test if row.transcript not in seen]
    sentences, names = [*{row.transcript: row for row in test}.values()], voice.speakers[:SPEAKERS]

    def spoken(rows: list[Utterance], name: str) -> list[np.ndarray]:
        said = (voice.speak(row.transcript, row.language, speaker=name) for row in rows)
        return [soxr.resample(speech.waveform, speech.sample_rate, RATE) for speech in said]

    def recorded(rows: list[Utterance]) -> list[np.ndarray]:
        return [reader.read(*row.clip) for row in rows]

    def heard(rows: list[Utterance], waveforms: list[np.ndarray]) -> list[str]:
        return judge.transcribe(waveforms, [row.language for row in rows], sample_rate=RATE)

    real = dict(zip(test, heard(test, recorded(test)), strict=True))
    said = heard(sentences, spoken(sentences, names[0]))
    made = dict(zip((row.transcript for row in sentences), said, strict=True))
    own, table = [row for row in test if row.speaker == names[0]], []
    for title, rows in (("All", test), (f"Those that {names[0]} recorded", own)):
        texts, languages = [row.transcript for row in rows], [row.language for row in rows]
        ours, theirs = (
            speechmill.score(texts, found, languages).cer
            for found in ([made[text] for text in texts], [real[row] for row in rows])
        )
        table.append([title, len(rows), f"{ours:.1%}", f"{theirs:.1%}", f"{ours / theirs:.2f}"])
    print_table(["Test clips", "Count", f"CER as {names[0]}", "CER recorded", "Ratio"], table)

    def embedded(waveforms: list[np.ndarray]) -> np.ndarray:
        return np.stack([embed_voice(waveform, RATE) for waveform in waveforms])

    examples = ([row for row in learnt if row.speaker == name][:SENTENCES] for name in names)
    centres = np.stack([embedded(recorded(rows)).mean(0) for rows in examples])
    centres /= np.linalg.norm(centres, axis=1, keepdims=True)
    picks = [
        (embedded(spoken(sentences[:SENTENCES], name)) @ centres.T).argmax(1) for name in names
    ]
    right = {name: (picks[at] == at).mean() for at, name in enumerate(names)}
    right["All"] = np.mean([*right.values()])
    print()
    print_table(["Speaker", "Picked"], [[name, f"{share:.0%}"] for name, share in right.items()])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path)
    parser.add_argument("--judge", type=Path, help="a `ctc` export, trained on the same split")
    parser.add_argument("--keep", type=Path, help="a folder for the projects")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        root = (args.keep or Path(folder)).resolve()
        judge = (args.judge or train(root / "judge", args.source, {"recipe": "ctc"})).resolve()
        entry = {"recipe": "diffusion", "evaluate": {"asr": str(judge)}}
        report(root / "voice", train(root / "voice", args.source, entry), judge)


if __name__ == "__main__":
    main()
