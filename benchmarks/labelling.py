"""Does labelling pay? A fifth of the transcripts, that fifth with labels for the rest, and all.

`python -m benchmarks.labelling $SPEECHMILL_TEST_DATA/speechocean/manifest.parquet --keep DIR`. The
model that is trained on the fifth labels the rest. Each trains a recipe's `tiny` preset through
`dvc repro`, and with `--keep` a stopped benchmark goes on. More rows make more steps, so the fifth
is also trained for as many as the labelled run takes. `--set` is as in `benchmarks.real_speech`.
"""

import argparse
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from benchmarks.measure import print_table
from benchmarks.real_speech import NAME, _entry, cpu_minutes, open_corpus, write_project
from speechmill.base.files import read_json
from speechmill.conversion.convert import convert_model
from speechmill.evaluation.errors.intervals import compare
from speechmill.modeling.exports import ExportInfo
from speechmill.modeling.opening import open_model

_KEPT_SHARE = 0.2
_TITLES = {
    "fifth": "A fifth",
    "longer": "A fifth, for as many steps as with labels",
    "labelled": "A fifth, and labels for the rest",
    "all": "All true transcripts",
}
_CONTROLS = ("fifth", "longer")


def write_sources(manifest: Path, folder: Path, most: int | None) -> None:
    """`all`, and its two parts: `fifth`, which has the dev and test rows too, and `rest`."""
    rows = pl.read_parquet(manifest).with_columns(
        tar_path=f"{manifest.parent}/" + pl.col("tar_path")
    )
    rows = rows.sample(fraction=1.0, shuffle=True, seed=0).with_columns(
        place=pl.int_range(pl.len()).over("split")
    )
    rows = rows.filter(pl.col("place") < (most or len(rows)))
    is_train = pl.col("split") == "train"
    is_hidden = is_train & (pl.col("place") >= _KEPT_SHARE * is_train.sum())
    parts = {"all": rows, "fifth": rows.filter(~is_hidden)}
    parts["rest"] = rows.filter(is_hidden).drop("transcript")
    for name, part in parts.items():
        if not (path := folder / f"{name}.parquet").exists():
            part.drop("place").sort("sample_id").write_parquet(path)


def train(root: Path, sources: list[dict[str, Any]], entry: dict[str, Any]) -> pl.DataFrame:
    """Gives the test rows, with their errors."""
    write_project(root, {"sources": sources}, entry)
    print(f"{root.name}: {cpu_minutes(root, 'train'):.1f} CPU minutes", flush=True)
    # Not the stage, which would spend most of its time on the base model.
    command = ["speechmill", "evaluate", root / "data/models" / NAME, sources[0]["path"]]
    subprocess.run([*command, "--out", root / "scores"], check=True)
    return pl.read_parquet(root / "scores/utterances.parquet").sort("sample_id")


def label(folder: Path, out: Path, beams: int, short_window: bool) -> None:
    model = folder / "fifth/data/models" / NAME
    if short_window:
        export, model = model, folder / "converted"
        if not model.exists():
            corpus = open_corpus(folder / "fifth")
            clip = corpus.utterances(corpus.rows("dev")[:1])
            convert_model(open_model(export), "ct2-int8", model, clip, limit=1, short_window=True)
    command = ["speechmill", "label", model, folder / "rest.parquet", "--beams", str(beams)]
    command += ["--min-confidence", "0"]  # `--drop` filters them.
    subprocess.run([*command, "--out", out], check=True)


def paired(rows: pl.DataFrame, other: pl.DataFrame) -> str:
    assert rows["sample_id"].equals(other["sample_id"])
    columns = (part.to_numpy() for part in (rows["errors"], other["errors"], rows["words"]))
    test = compare(*columns, rows["speaker"].to_list())
    low, high = (100 * end for end in test.interval)
    return f"{100 * test.difference:+.1f} ({low:+.1f} to {high:+.1f}), p = {test.p_value:.2g}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("manifest", type=Path, help="Parquet, with `split` and `tar_path`")
    parser.add_argument("--recipe", default="ctc")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--drop", type=float, default=0.5, help="the least confident labels' share")
    parser.add_argument("--weight", type=float, default=0.5, help="a label's, beside a true text's")
    parser.add_argument("--beams", type=int, default=5, help="for the labels")
    parser.add_argument("--short-window", action="store_true", help="label so, with ct2-int8")
    parser.add_argument("--rows", type=int, help="of each split at most, for a trial")
    parser.add_argument("--keep", type=Path, help="a folder for the projects")
    args = parser.parse_args()
    entry = _entry(args.recipe, args.set)
    with tempfile.TemporaryDirectory() as name:
        (folder := (args.keep or Path(name)).resolve()).mkdir(parents=True, exist_ok=True)
        write_sources(args.manifest.resolve(), folder, args.rows)
        fifth, whole = ({"path": str(folder / f"{part}.parquet")} for part in ("fifth", "all"))
        found = {"fifth": train(folder / "fifth", [fifth], entry)}
        if not (labels := folder / "labels/manifest.parquet").exists():
            label(folder, labels.parent, args.beams, args.short_window)
        least = float(np.quantile(pl.read_parquet(labels)["confidence"], args.drop))
        confident = {"confidence": {"min": least}}
        labelled = {"path": str(labels), "filter": confident, "weight": args.weight}
        found["labelled"] = train(folder / "labelled", [fifth, labelled], entry)
        steps = int(ExportInfo.load(folder / "labelled/data/models" / NAME).health["steps"])
        longer = _entry(args.recipe, [*args.set, f"train.steps={steps}"])
        found["longer"] = train(folder / "longer", [fifth], longer)
        found["all"] = train(folder / "all", [whole], entry)
        scores = {key: read_json(folder / key / "scores/metrics.json") for key in found}
    table = [
        [
            title,
            *(f"{scores[key][rate]:.1%}" for rate in ("wer", "cer")),
            *("" if key == other else paired(found[key], found[other]) for other in _CONTROLS),
        ]
        for key, title in _TITLES.items()
    ]
    against = ["WER against a fifth, in points", "Against the longer run"]
    print_table(["Trained on", "WER", "CER", *against], table)


if __name__ == "__main__":
    main()
