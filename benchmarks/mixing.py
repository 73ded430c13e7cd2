"""Whether tight sorting costs accuracy, and why: WER on the demo, at equal audio in each step.

`python -m benchmarks.mixing [--arms sorted random ... | --arms all] [--seeds 3] [--steps 2000]`.
Each run is the `cohere` `tiny` preset through `dvc repro`. Choose a remedy by the dev WER.
"""

import argparse
import subprocess
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from statistics import mean
from typing import Any

import yaml

from benchmarks.measure import print_table
from speechmill.base.files import read_json
from speechmill.modeling.exports import ExportInfo
from speechmill.project.init import create_project
from speechmill.training.log import LogReader

SORTED = {"looseness": 0.03, "max_seconds": 12, "mix_lengths": True}
UNMIXED = SORTED | {"mix_lengths": False}
# A sorted batch has 13.5 utterances on average.
RANDOM = {"looseness": 1, "size": 14, "max_seconds": None, "mix_lengths": False}
SHORT_FIRST = {"short_first_epochs": 1}
BATCH_NORM = {"batch_norm": "batch"}


@dataclass(frozen=True)
class Arm:
    asks: str
    batch: dict[str, Any]
    train: dict[str, Any] = field(default_factory=dict)


ARMS = {
    "sorted": Arm("the low padding that is wanted", SORTED),
    "loose": Arm("does more padding help?", SORTED | {"looseness": 0.2, "max_seconds": 13}),
    "random": Arm("the accuracy that is wanted", RANDOM),
    "sorted-batch-norm": Arm("does BatchNorm give a batch's length away?", SORTED, BATCH_NORM),
    "random-batch-norm": Arm("its control", RANDOM, BATCH_NORM),
    "sorted-unmixed": Arm("do steps of one length hurt?", UNMIXED),
    "sorted-neither": Arm("and both together?", UNMIXED, BATCH_NORM),
    "sorted-short-first": Arm("does a first epoch from short to long help?", SORTED | SHORT_FIRST),
}


def train(root: Path, arm: Arm, seed: int, steps: int) -> dict[str, float]:
    params = yaml.safe_load((root / "params.yaml").read_text())
    params["models"]["cohere"] = {
        "recipe": "cohere",
        "batch": arm.batch,
        "train": {"seed": seed, "steps": steps, "export": "last", **arm.train},
    }
    (root / "params.yaml").write_text(yaml.safe_dump(params))
    subprocess.run(["dvc", "repro", "--quiet", "evaluate@cohere"], cwd=root, check=True)

    run = root / "data/runs/cohere" / ExportInfo.load(root / "data/models/cohere").fingerprint
    log = LogReader(run / "log.jsonl").new_records()
    done = [record["progress"] for record in log if record.get("event") == "finished"][-1]

    def curve(key: str) -> list[float]:
        return [record["metrics"][key] for record in log if key in record.get("metrics", {})]

    return {
        "utterances": done["utterances"] / steps,
        "padding": mean(curve("speed/padding")),
        "loss": mean(curve("train/loss")[-10:]),
        "dev": curve("dev/wer")[-1],
        "test": read_json(root / "metrics/cohere.json")["wer"],
    }


def main() -> None:
    listing = "\n".join(f"  {name:<22}{arm.asks}" for name, arm in ARMS.items())
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog=f"arms:\n{listing}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument(
        "--arms", nargs="+", choices=[*ARMS, "all"], default=["sorted", "random"], metavar="ARM"
    )
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=2000)
    args, rows = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as folder:
        create_project(root := Path(folder))
        for name in ARMS if "all" in args.arms else args.arms:
            runs = [train(root, ARMS[name], s, args.steps) for s in range(args.seeds)]
            means = {key: mean(run[key] for run in runs) for key in runs[0]}
            forms = ("{utterances:.1f}", "{padding:.1%}", "{loss:.3f}", "{dev:.1%}", "{test:.1%}")
            by_seed = ", ".join(f"{run['test']:.1%}" for run in runs)
            rows.append([name, *(form.format_map(means) for form in forms), by_seed])
            print(*rows[-1], sep="  ", flush=True)  # All the arms take two hours.
    header = ["Arm", "Utterances a step", "Audio padding", "Training loss", "Dev WER", "Test WER"]
    print_table([*header, "By seed"], rows)


if __name__ == "__main__":
    main()
