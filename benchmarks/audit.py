"""How well `speechmill audit` finds planted faults, beside filters on WER and CER.

With a stock model:
`python -m benchmarks.audit $SPEECHMILL_TEST_DATA/speechocean/manifest.parquet --split test`.
Add `--model nvidia/parakeet-tdt-0.6b-v3 --faults wrong_word` for one wrong word in a sentence.
With a model that is first trained on the spoilt rows themselves:
`python -m benchmarks.audit $SPEECHMILL_TEST_DATA/msc/manifest.parquet --train ctc`.
With `--folder`, a stopped benchmark goes on, and `benchmarks.audit_gain` shares its models.
"""

import argparse
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import polars as pl
from rapidfuzz.distance import Levenshtein
from scipy.stats import mannwhitneyu

from benchmarks.measure import cpu_seconds, print_table
from benchmarks.real_speech import NAME
from benchmarks.spoilt import ALL_FAULTS, FAULTS, folder_name, spoil, spoil_training_rows, train
from speechmill.base.files import fingerprint
from speechmill.corpus.sampling import evenly
from speechmill.text.normalize import normalize


def auroc(wrong: np.ndarray, right: np.ndarray) -> float:
    return float(mannwhitneyu(wrong, right).statistic / (len(wrong) * len(right)))


def run_audit(
    model: str, rows: pl.DataFrame, audio_root: Path, folder: Path, options: list[str]
) -> pl.DataFrame:
    out = folder / f"audit-{fingerprint([model, rows['transcript'].to_list(), options])}"
    if not (out / "audit.json").exists():
        out.mkdir(parents=True, exist_ok=True)
        rows.write_parquet(manifest := out / "manifest.parquet")
        command = ["speechmill", "audit", model, manifest, "--audio-root", audio_root, *options]
        took_s = cpu_seconds(lambda: subprocess.run([*command, "--out", out], check=True), 1)
        print(f"{took_s:.0f} CPU s for {rows['duration_s'].sum():.0f} s of audio.\n")
    return pl.read_parquet(out / "audit.parquet").join(rows["sample_id", "fault"], "sample_id")


def compare(rows: pl.DataFrame) -> None:
    pairs = [
        (normalize(text, language), normalize(hypothesis, language))
        for text, hypothesis, language in rows["transcript", "hypothesis", "language"].rows()
    ]
    wer = np.array([Levenshtein.distance(a.split(), b.split()) / len(a.split()) for a, b in pairs])
    cer = np.array([Levenshtein.distance(a, b) / len(a) for a, b in pairs])
    fault = rows["fault"].to_numpy()
    right, planted = fault == "none", [name for name in ALL_FAULTS if name in fault]
    filters = {"`audit`": (rows["suspicion"].to_numpy(), rows["flagged"].to_numpy())}
    filters["WER over 10%, as in distil-whisper"] = wer, wer > 0.1
    for name, rates in (("WER", wer), ("CER", cer)):  # It takes the answers to find this limit.
        limit = np.quantile(rates[right], 0.95)
        filters[f"{name} over {limit:.0%}, set to flag 5% of the rest"] = rates, rates > limit
    print_table(
        ["Filter", "AUROC", *planted, "Spoilt rows flagged", "The rest flagged"],
        [
            [
                name,
                *(
                    f"{auroc(scores[wrong], scores[right]):.3f}"
                    for wrong in (~right, *(fault == kind for kind in planted))
                ),
                *(f"{flags[some].mean():.1%}" for some in (~right, right)),
            ]
            for name, (scores, flags) in filters.items()
        ],
    )
    found = rows.filter("flagged", pl.col("fault") != "none")
    named = (found["reason"] == found["fault"]).sum()
    print(f"\n{len(rows)} rows, {np.sum(~right)} spoilt. Median WER of the rest: ", end="")
    print(f"{np.median(wer[right]):.0%}. The reason is right for {named} of {len(found)} found.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path)
    parser.add_argument("--model", default="facebook/wav2vec2-base-960h")
    parser.add_argument("--split", help="only this split's rows")
    parser.add_argument("--rows", type=int, help="at most so many, evenly spread")
    parser.add_argument("--train", metavar="RECIPE", help="and audit its training rows with it")
    parser.add_argument("--epochs", type=float)
    parser.add_argument("--share", type=float, default=0.15)
    parser.add_argument("--faults", nargs="+", choices=ALL_FAULTS, default=FAULTS)
    parser.add_argument("--option", action="append", default=[], help="as --option=--disturb")
    parser.add_argument("--folder", type=Path)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder, model = (args.folder or Path(scratch)).resolve(), args.model
        if args.train:
            rows = spoil_training_rows(args.source, args.share, args.faults, args.rows)
            folder /= folder_name(args.share, args.faults)
            train(folder, rows, args.source.parent, args.train, args.epochs)
            rows, model = rows.filter(split="train"), str(folder / "data/models" / NAME)
        else:
            rows = pl.read_parquet(args.source)
            rows = rows.filter(split=args.split) if args.split else rows
            rows = rows[evenly(np.arange(len(rows)), args.rows or len(rows))]
            rows = spoil(rows, args.share, args.faults)
        compare(run_audit(model, rows, args.source.parent, folder, args.option))


if __name__ == "__main__":
    main()
