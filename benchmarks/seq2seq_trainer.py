"""CPU time to the same dev WER: `whisper` `tiny` beside the usual Seq2SeqTrainer fine-tune.

`python -m benchmarks.seq2seq_trainer $SPEECHMILL_TEST_DATA/speechocean/manifest.parquet` takes
several CPU hours. The peer follows Hugging Face's guide to fine-tuning Whisper: every clip padded
to 30 s, batches of 16, a rate of 1e-5, and a tenth of the run as warm-up. Its time counts up to
its best evaluation. Speechmill trains anew for more and more epochs until it is as good, and each
of its times is a whole `dvc repro`. Both are scored alike, on all dev clips at the 30 s window.
"""

import argparse
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from transformers import (
    Seq2SeqTrainer,
    Seq2SeqTrainingArguments,
    WhisperForConditionalGeneration,
    WhisperProcessor,
)

from benchmarks.measure import print_table
from benchmarks.real_speech import NAME, cpu_minutes, open_corpus, score_export, write_project
from speechmill.audio.reader import AudioReader
from speechmill.corpus.sampling import evenly
from speechmill.corpus.store import Utterance
from speechmill.evaluation.scoring import score

MODEL = "openai/whisper-tiny"


def row(trainer: str, epochs: float, wer: float, minutes: float) -> list[str]:
    return [trainer, f"{epochs:g}", f"{wer:.1%}", f"{minutes:.1f}"]


def run_peer(
    train: list[Utterance], dev: list[Utterance], epochs: int, out: Path
) -> list[tuple[float, float]]:
    """Dev WER, and CPU minutes so far, after each epoch."""
    started, language, results = time.process_time(), train[0].language, []
    processor = WhisperProcessor.from_pretrained(MODEL, language=language, task="transcribe")
    model = WhisperForConditionalGeneration.from_pretrained(MODEL)
    model.generation_config.update(language=language, task="transcribe", forced_decoder_ids=None)
    reader = AudioReader(16_000)

    def prepare(utterance: Utterance) -> dict[str, Any]:
        made = processor(reader.read(*utterance.clip), sampling_rate=16_000, return_tensors="pt")
        ids = processor.tokenizer(utterance.transcript).input_ids
        return {"input_features": made.input_features[0], "labels": torch.tensor(ids[1:])}

    def collate(rows: list[dict[str, Any]]) -> dict[str, torch.Tensor]:
        labels = [row["labels"] for row in rows]
        return {
            "input_features": torch.stack([row["input_features"] for row in rows]),
            "labels": torch.nn.utils.rnn.pad_sequence(labels, True, -100),
        }

    def measure(predicted: Any) -> dict[str, float]:
        rows = [row[row >= 0] for row in predicted.predictions]
        texts = [processor.decode(row, skip_special_tokens=True) for row in rows]
        wer = score([u.transcript for u in dev], texts, [u.language for u in dev])["wer"]
        results.append((wer, (time.process_time() - started) / 60))
        print(*row("Seq2SeqTrainer", len(results), *results[-1]), flush=True)
        return {"wer": wer}

    settings = Seq2SeqTrainingArguments(
        str(out),
        use_cpu=True,
        num_train_epochs=epochs,
        per_device_train_batch_size=16,
        per_device_eval_batch_size=8,
        learning_rate=1e-5,
        warmup_steps=0.1,
        eval_strategy="epoch",
        save_strategy="no",
        predict_with_generate=True,
        generation_max_length=225,
        report_to=[],
    )
    Seq2SeqTrainer(
        model,
        settings,
        data_collator=collate,
        train_dataset=[*map(prepare, train)],
        eval_dataset=[*map(prepare, dev)],
        compute_metrics=measure,
    ).train()
    return results


def run_speechmill(
    root: Path, sources: dict[str, Any], dev: list[Utterance], epochs: float, clips: int | None
) -> tuple[float, float]:
    """Dev WER, and the CPU minutes of every stage up to the export."""
    train = {"epochs": epochs} | ({"max_samples": clips, "dev_samples": clips} if clips else {})
    write_project(root, sources, {"recipe": "whisper", "train": train})
    minutes = cpu_minutes(root, "train")
    return score_export(root / "data/models" / NAME, "whisper", dev)["wer"], minutes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path)
    parser.add_argument("--peer-epochs", type=int, default=2)
    parser.add_argument("--epochs", type=float, nargs="+", default=[1, 2, 4])
    parser.add_argument("--only", choices=("peer", "speechmill"), help="to give each a core")
    parser.add_argument("--clips", type=int, help="so many of train and of dev, for a trial")
    parser.add_argument("--keep", type=Path, help="a folder for the projects")
    args = parser.parse_args()
    sources = {"sources": [{"path": str(args.source.resolve())}]}
    peer, ours = [], []
    with tempfile.TemporaryDirectory() as scratch:
        folder = (args.keep or Path(scratch)).resolve()
        write_project(root := folder / "corpus", sources, {"recipe": "whisper"})
        subprocess.run(["dvc", "repro", "index"], cwd=root, check=True)
        corpus = open_corpus(root)
        dev = corpus.utterances(evenly(corpus.rows("dev"), args.clips))
        if args.only != "speechmill":
            train = corpus.utterances(corpus.rows("train")[: args.clips])
            peer = run_peer(train, dev, args.peer_epochs, folder / "peer")
        for epochs in args.epochs if args.only != "peer" else ():
            root = folder / f"{epochs:g}"
            ours.append(run_speechmill(root, sources, dev, epochs, args.clips))
            print(*row("Speechmill", epochs, *ours[-1]), flush=True)
            if peer and ours[-1][0] <= min(peer)[0]:
                break
    rows = [row("Seq2SeqTrainer", n, *result) for n, result in enumerate(peer, 1)]
    rows += [row("Speechmill", n, *result) for n, result in zip(args.epochs, ours, strict=False)]
    print_table(["Trainer", "Epochs", "Dev WER", "CPU minutes"], rows)
    if peer and ours:
        (best, their_minutes), (wer, minutes) = min(peer), ours[-1]
        reached = f"reached the peer's best in {minutes / their_minutes:.0%} of its time"
        print("\nSpeechmill", f"{reached}." if wer <= best else "did not reach the peer's best.")


if __name__ == "__main__":
    main()
