"""From recordings with no text to a better model, beside the same audio's true transcripts.

`python -m benchmarks.raw_recordings $SPEECHMILL_TEST_DATA/speechocean/manifest.parquet --keep DIR`
joins the training clips into recordings of several minutes, and drops their text. The `label` stage
labels them, and `whisper` `tiny` trains on the labels. Only dev and test keep people's transcripts.
"""

import argparse
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import polars as pl
import soundfile

from benchmarks.measure import cpu_seconds, print_table
from benchmarks.real_speech import NAME, cpu_minutes, write_project
from speechmill.audio.reader import AudioReader
from speechmill.base.files import read_json
from speechmill.corpus.opening import open_source
from speechmill.corpus.settings import CorpusSettings
from speechmill.evaluation.scoring import score

RATE, CLIPS_TOGETHER, PAUSES_S = 16_000, 60, (0.0, 0.0, 0.2, 0.5, 1.0)


def write_sources(manifest: Path, root: Path, recordings: int | None = None) -> None:
    """`raw/`; `held_out.parquet`; and `truth.parquet`, which only `label_errors` reads."""
    (root / "raw").mkdir(parents=True)
    rows = pl.read_parquet(manifest).filter(pl.col("split") != "train")
    rows = rows.with_columns(tar_path=f"{manifest.parent}/" + pl.col("tar_path"))
    rows.write_parquet(root / "held_out.parquet")
    settings, reader = CorpusSettings(sources=[str(manifest)]).as_given(), AudioReader(RATE)
    random, truth = np.random.default_rng(0), []
    with (
        tempfile.TemporaryDirectory() as scratch,
        open_source(settings, str(manifest), root, Path(scratch)) as source,
    ):
        clips = source.corpus.utterances(source.corpus.rows("train"))
        for first in range(0, len(clips), CLIPS_TOGETHER)[:recordings]:
            parts, name = [], f"raw/{first:05}.wav"
            for clip in clips[first : first + CLIPS_TOGETHER]:
                middle_s = sum(map(len, parts)) / RATE + clip.duration_s / 2
                truth.append({"audio_path": name, "middle_s": middle_s, "text": clip.transcript})
                pause = random.normal(0, 1e-3, int(RATE * random.choice(PAUSES_S)))
                parts += [reader.read(*clip.clip), pause]
            soundfile.write(root / name, np.concatenate(parts).clip(-1, 1), RATE)
    pl.DataFrame(truth).write_parquet(root / "truth.parquet")


def with_truth(root: Path) -> pl.DataFrame:
    """The kept labels, each with the true `text` of the clips whose middles it holds."""
    labels = pl.read_parquet(root / "data/source-labels/1/manifest.parquet")
    is_inside = (pl.col("middle_s") - pl.col("start_s")).is_between(0, pl.col("duration_s"))
    texts = labels.join(pl.read_parquet(root / "truth.parquet"), "audio_path").filter(is_inside)
    texts = texts.sort("middle_s").group_by("sample_id").agg(pl.col("text").str.join(" "))
    return labels.join(texts, "sample_id", "left").with_columns(pl.col("text").fill_null(""))


def label_errors(root: Path) -> float:
    """Their WER. A clip that was cut in two adds errors, so it is an upper bound."""
    return float(score(*with_truth(root)["text", "transcript", "language"])["wer"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("manifest", type=Path, help="Parquet, with `split` and `tar_path`")
    parser.add_argument("--model", default="nvidia/parakeet-tdt-0.6b-v3", help="that labels")
    parser.add_argument("--recordings", type=int, help="only so many, for a trial")
    parser.add_argument("--labels-only", action="store_true", help="train nothing")
    parser.add_argument("--keep", type=Path, help="a folder for the projects")
    args = parser.parse_args()
    raw = {"path": "raw", "language": "en", "label": {"model": args.model}}
    projects = {"labels": ["held_out.parquet", raw], "transcripts": [str(args.manifest.resolve())]}
    with tempfile.TemporaryDirectory() as name:
        folder = (args.keep or Path(name)).resolve()
        for key, sources in projects.items():
            write_project(folder / key, {"sources": sources}, {"recipe": "whisper"})
        if not ((root := folder / "labels") / "truth.parquet").exists():
            write_sources(args.manifest.resolve(), root, args.recordings)
        command = ["dvc", "repro", "index"]
        seconds = cpu_seconds(lambda: subprocess.run(command, cwd=root, check=True), repeats=1)
        print(f"{seconds / 60:.1f} CPU minutes. The kept labels' WER: {label_errors(root):.1%}.")
        rows = []
        for key in () if args.labels_only else projects:
            minutes = cpu_minutes(folder / key, "evaluate")
            scores = read_json(folder / key / f"metrics/{NAME}.json")
            rows.append([key, f"{scores['wer']:.1%}", f"{scores['cer']:.1%}", f"{minutes:.1f}"])
    print_table(["Trained on", "WER", "CER", "CPU minutes to train and score"], rows)


if __name__ == "__main__":
    main()
