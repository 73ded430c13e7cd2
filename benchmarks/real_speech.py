"""A `tiny` preset on a real corpus, through `dvc repro`: test CER, WER and CPU minutes.

`python -m benchmarks.real_speech ctc $SPEECHMILL_TEST_DATA/msc/manifest.parquet`, or `whisper` on
`speechocean`. `--set train.epochs=2` overrides a key of the entry. A language model is scored
with and without. `--also NAME=SOURCE` adds a test set, such as LibriSpeech to show forgetting.
"""

import argparse
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import yaml

from benchmarks.measure import cpu_seconds, print_table
from speechmill.audio.reader import AudioReader
from speechmill.base.files import read_json, write_json
from speechmill.base.paths import CACHE, CORPUS
from speechmill.corpus.store import Corpus, Utterance
from speechmill.evaluation.scoring import score
from speechmill.modeling.opening import open_model
from speechmill.project.init import create_project
from speechmill.runtimes.ctc_decoding import ARPA

NAME = "benchmark"


def write_project(root: Path, corpus: dict[str, Any], entry: dict[str, Any]) -> None:
    """A project that is there already keeps its runs, so a stopped benchmark goes on."""
    if not (root / "params.yaml").exists():
        create_project(root)
    (root / "params.yaml").write_text(yaml.safe_dump({"corpus": corpus, "models": {NAME: entry}}))


def cpu_minutes(root: Path, stage: str) -> float:
    """Of the stage and all that it needs."""
    command = ["dvc", "repro", f"{stage}@{NAME}"]
    return cpu_seconds(lambda: subprocess.run(command, cwd=root, check=True), repeats=1) / 60


def open_corpus(root: Path) -> Corpus:
    return Corpus.open(root / CORPUS, root=root, cache=root / CACHE)


def score_export(export: Path, recipe: str, utterances: list[Utterance]) -> dict[str, Any]:
    model = open_model(export, recipe).recogniser("cpu")
    reader = AudioReader(model.sample_rate)
    found = model.hypotheses(utterances, lambda utterance: reader.read(*utterance.clip))
    texts = [(u.transcript, found[at].text, u.language) for at, u in enumerate(utterances)]
    return score(*zip(*texts, strict=True))


def score_without_language_model(root: Path) -> dict[str, Any]:
    corpus = open_corpus(root)
    with tempfile.TemporaryDirectory() as folder:
        export = Path(shutil.copytree(root / "data/models" / NAME, Path(folder) / "export"))
        write_json(export / "decoding.json", read_json(export / "decoding.json") | {"weight": 0})
        return score_export(export, "ctc", corpus.utterances(corpus.rows("test")))


def _entry(recipe: str, overrides: list[str]) -> dict[str, Any]:
    entry: dict[str, Any] = {"recipe": recipe}
    for override in overrides:
        key, _, value = override.partition("=")
        *parents, last = key.split(".")
        section = entry
        for parent in parents:
            section = section.setdefault(parent, {})
        section[last] = yaml.safe_load(value)
    return entry


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipe")
    parser.add_argument("source", type=Path)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--also", action="append", default=[], metavar="NAME=SOURCE")
    parser.add_argument("--language", default="en", help="of the sources in --also")
    parser.add_argument("--keep", type=Path, help="a folder for the project")
    args = parser.parse_args()
    corpus: dict[str, Any] = {"sources": [{"path": str(args.source.resolve())}]}
    corpus["test_sets"] = {
        name: {"path": str(Path(source).resolve()), "language": args.language}
        for name, source in (pair.split("=", 1) for pair in args.also)
    }
    with tempfile.TemporaryDirectory() as folder:
        root = (args.keep or Path(folder)).resolve()
        write_project(root, corpus, _entry(args.recipe, args.set))
        training, scoring = cpu_minutes(root, "train"), cpu_minutes(root, "evaluate")
        metrics = read_json(root / f"metrics/{NAME}.json")
        rows = {
            "Test": metrics,
            **{name: metrics["test_sets"][name] for name in corpus["test_sets"]},
        }
        if (root / "data/models" / NAME / ARPA).exists():
            rows["Test, without the language model"] = score_without_language_model(root)
    print_table(
        ["Set", "CER", "WER"],
        [[name, f"{row['cer']:.1%}", f"{row['wer']:.1%}"] for name, row in rows.items()],
    )
    print(f"\nCPU minutes: {training:.1f} up to the export, and {scoring:.1f} to evaluate it.")


if __name__ == "__main__":
    main()
