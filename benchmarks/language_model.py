"""Builds the `ctc` language model from a tenth of a text and from all of it: time, memory, size.

`python -m benchmarks.language_model $SPEECHMILL_TEST_DATA/msc/manifest.parquet
$SPEECHMILL_TEST_DATA/text/ml-wikipedia.txt.gz`. `--times 10` adds a text ten times as large, made
of the same lines with their words in other orders.
"""

import argparse
import random
import tempfile
from pathlib import Path

import pyarrow.parquet as pq

from benchmarks.measure import in_new_process, print_table
from speechmill.corpus.reading.formats.lines import read_lines
from speechmill.params.recipes import import_from, recipe_folder


def build(manifest: Path, text: Path, out: Path) -> None:
    """With its imports, which take the same few seconds for any text."""
    vocabulary, options, language_model = (
        import_from(recipe_folder("ctc", None, "recipe"), name)
        for name in ("vocabulary", "options", "language_model")
    )
    rows = pq.read_table(manifest, columns=["transcript", "split"]).to_pylist()
    train = [row["transcript"] for row in rows if row["split"] == "train"]
    scored = [row["transcript"] for row in rows if row["split"] != "train"]
    tokenizer = vocabulary.train_vocabulary(train, 0, verbatim=False)
    chosen = options.LanguageModelOptions(text=str(text))
    language_model.write_language_model(chosen, {"": train}, scored, tokenizer, out)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("manifest", type=Path)
    parser.add_argument("text", type=Path)
    parser.add_argument("--times", type=int, default=1)
    args, rng, rows = parser.parse_args(), random.Random(0), []
    lines = [str(line) for _, line in read_lines(args.text, str(args.text))]
    texts = [lines[:1], lines[::10], lines]
    if args.times > 1:
        again = (line.split() for _ in range(args.times - 1) for line in lines)
        texts.append([*lines, *(" ".join(rng.sample(words, len(words))) for words in again)])
    with tempfile.TemporaryDirectory() as folder:
        text, out = Path(folder, "text"), Path(folder, "model.arpa.gz")
        for chosen in texts:
            text.write_text("\n".join(chosen), "utf-8")
            seconds, peak_gb = in_new_process(build, args.manifest, text, out)
            text_mb, model_mb = (f"{file.stat().st_size / 1e6:.1f}" for file in (text, out))
            rows.append([f"{len(chosen):,}", text_mb, f"{seconds:.1f}", f"{peak_gb:.2f}", model_mb])
    print_table(["Lines", "Text, MB", "CPU seconds", "Peak GB", "Model, MB"], rows)


if __name__ == "__main__":
    main()
