"""`omnivoice` `tiny`: its round-trip WER and its likeness, without a voice prompt and with one.

`python -m benchmarks.voice_prompt demo/manifest.parquet JUDGE --keep FOLDER` trains it through
`dvc repro`, and has it say test texts. Each prompt is another test clip in the text's language, and
likeness is to that clip. `--steps` sets the length of the run, and `--voice-frames 0` gives
upstream's prompts. Run it in the environment that `.ci/omnivoice` makes.
"""

import argparse
import tempfile
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import soundfile

import speechmill
from benchmarks.measure import print_table
from benchmarks.real_speech import NAME, cpu_minutes, open_corpus, write_project
from speechmill.audio.reader import AudioReader
from speechmill.corpus.sampling import evenly
from speechmill.corpus.store import Utterance
from speechmill.evaluation.synthesis.likeness import embed_voice
from speechmill.evaluation.synthesis.quality import predict_quality


def compare(model: speechmill.Model, judge: speechmill.Model, clips: Sequence[Utterance]) -> None:
    rate, rows = model.sample_rate, []
    reader, languages = AudioReader(rate), [clip.language for clip in clips]
    prompts = [
        next((u for u in (*clips[at + 1 :], *clips[:at]) if u.language == clip.language), clip)
        for at, clip in enumerate(clips)
    ]
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder) / "voice.wav"
        for title, is_prompted in (("None", False), ("Another clip", True)):
            said, likeness = [], []
            for seed, (clip, prompt) in enumerate(zip(clips, prompts, strict=True)):
                soundfile.write(file, real := reader.read(*prompt.clip), rate)
                voice = {"voice": file, "voice_text": prompt.transcript} if is_prompted else {}
                said += [model.speak(clip.transcript, clip.language, seed=seed, **voice).waveform]
                likeness.append(float(embed_voice(said[-1], rate) @ embed_voice(real, rate)))
            heard = judge.transcribe(said, languages, sample_rate=rate)
            found = speechmill.score([clip.transcript for clip in clips], heard, languages)
            quality = fmean(predict_quality(waveform, rate) for waveform in said[::4])
            rates = f"{found.wer:.1%}", f"{found.cer:.1%}"
            rows.append([title, found.words, *rates, f"{fmean(likeness):.2f}", f"{quality:.2f}"])
    print_table(["Voice prompt", "Words", "WER", "CER", "Likeness", "Predicted quality"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path)
    parser.add_argument("judge")
    parser.add_argument("--keep", type=Path, required=True, help="a folder for the project")
    parser.add_argument("--steps", type=int)
    parser.add_argument("--voice-frames", type=int)
    parser.add_argument("--prompts", type=int, default=200)
    args = parser.parse_args()
    judge = str(Path(args.judge).resolve()) if Path(args.judge).exists() else args.judge
    entry: dict[str, Any] = {"recipe": "omnivoice", "evaluate": {"asr": judge, "dev_prompts": 8}}
    entry["train"] = {"evaluate_every": "50%"} | ({"steps": args.steps} if args.steps else {})
    if args.voice_frames is not None:
        entry["model"] = {"voice_frames": args.voice_frames}
    root = args.keep.resolve()
    write_project(root, {"sources": [{"path": str(args.source.resolve())}]}, entry)
    print(f"CPU minutes up to the export: {cpu_minutes(root, 'train'):.1f}\n")
    corpus = open_corpus(root)
    clips = corpus.utterances(evenly(corpus.rows("test"), args.prompts))
    compare(speechmill.load(root / "data/models" / NAME), speechmill.load(judge), clips)


if __name__ == "__main__":
    main()
