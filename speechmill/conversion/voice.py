"""A `diffusion` model to four ONNX graphs, checked by having it and its export say the same."""

import json
import runpy
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, replace
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np
import torch

from speechmill.audio.spectrogram import Mel
from speechmill.base.errors import UserError
from speechmill.base.progress import progress
from speechmill.conversion.graphs import finish, quietly
from speechmill.corpus.speakers import Speakers
from speechmill.corpus.store import Utterance
from speechmill.evaluation.speaker import TooLong
from speechmill.modeling.synthesis import TextCoverage
from speechmill.runtimes.converted import Converted
from speechmill.runtimes.voice import GRAPHS, FlowVoice
from speechmill.text.front_end import FrontEnd

SCRIPT = "speak.py"
Inputs = dict[str, np.ndarray]

_FIXED_SIZE = ("language", "speaker", "time")
_RANDOM_TEXTS = 12
_MARKS = ",;:—.।?!"


def write_voice(voice: FlowVoice, folder: Path, out: Path, scratch: Path) -> Converted:
    """`voice` was loaded from the export in `folder`."""
    graphs: Any = voice.run
    examples: dict[str, Inputs] = {}

    def record(name: str, inputs: Inputs) -> Sequence[np.ndarray]:
        examples[name] = inputs
        return voice.run(name, inputs)

    inputs = voice.inputs([0] * 5, "a b c", voice.languages[0], None)
    replace(voice, run=record).say(inputs, voice.sampling)
    for name, outputs in GRAPHS.items():
        tensors = {key: torch.from_numpy(value) for key, value in examples[name].items()}
        any_length = {0: torch.export.Dim.DYNAMIC}
        with quietly(), torch.no_grad():
            torch.onnx.export(
                graphs.modules[name].eval(),
                f=scratch / f"{name}.onnx",
                kwargs=tensors,
                input_names=[*tensors],
                output_names=outputs,
                dynamic_shapes={key: None if key in _FIXED_SIZE else any_length for key in tensors},
                opset_version=18,
                verbose=False,
            )
        finish(scratch / f"{name}.onnx", out / f"{name}.onnx")
    tokenizer = ["tokenizer.json"] if voice.tokenizer else []
    for file in (*FrontEnd.FILES, Speakers.FILE, TextCoverage.FILE, *tokenizer):
        shutil.copyfile(folder / file, out / file)
    shape, languages = voice.shape, TextCoverage.load(folder).learnt
    _write_lexicon(voice.front_end, languages, out)
    names = dict(zip(languages, languages, strict=True))
    return Converted(
        "onnx", "voice", "onnxruntime", shape.max_seconds, names, asdict(shape), shape.sample_rate
    )


def _write_lexicon(front_end: FrontEnd, languages: Sequence[str], out: Path) -> None:
    """What the stock script has for a front end. Only English gets the whole dictionary."""
    numbers = {symbol: number for number, symbol in enumerate(front_end.symbols)}
    own = {word.lower() for word in front_end.pronunciations}
    words = {
        language: {
            word: [numbers[symbol] for symbol in symbols]
            for word, symbols in front_end.lexicon(language).items()
            if language == "en" or word in own
        }
        for language in languages
    }
    word = len(front_end.encode("a", languages[0]))  # A mark counts only after a word.
    marks = {mark: front_end.encode(f"a{mark}", languages[0])[word:] for mark in _MARKS}
    lexicon = {
        "format_version": 1,
        "symbols": front_end.symbols,
        "rules": front_end.rules,
        "marks": {mark: found[0] for mark, found in marks.items() if found},
        "words": words,
    }
    text = json.dumps(lexicon, ensure_ascii=False, separators=(",", ":"))
    (out / "lexicon.json").write_text(text, encoding="utf-8")


def check_voice(
    voice: FlowVoice, script: Path, languages: Sequence[str], utterances: Sequence[Utterance] | None
) -> dict[str, Any]:
    """Both say the same symbols from the same noise. `changed` is the distance between their mel
    spectrograms, as a share of the export's. Each pair is the export's figure and the script's."""
    stock = runpy.run_path(str(script))["say"]
    mel = Mel.for_griffin_lim(voice.sample_rate, 100, 80)
    texts, sums, seconds = [*_texts(voice, languages, utterances)], np.zeros(4), np.zeros(2)

    def export(inputs: Inputs, rng: np.random.Generator) -> np.ndarray:
        return voice.say(inputs, voice.sampling, lambda size: rng.standard_normal(size, np.float32))

    sides: list[Callable[[Inputs, np.random.Generator], np.ndarray]] = [export, stock]
    with progress("Speaking with the export and in onnxruntime", len(texts)) as advance:
        for seed, inputs in enumerate(texts):
            advance(1)
            said = []
            try:
                for side, say in enumerate(sides):
                    started = time.perf_counter()
                    said.append(say(inputs, np.random.default_rng(seed)))
                    seconds[side] += time.perf_counter() - started
            except TooLong:  # From the export, which goes first.
                continue
            size = max(map(len, said))
            old, new = (mel.of(np.pad(wave, (0, size - len(wave)))).exp() for wave in said)
            sums += [1, size / voice.sample_rate, float((new - old).abs().sum()), float(old.sum())]
    clips, audio_s, distance, whole = sums.tolist()
    return {
        "clips": int(clips),
        "changed": distance / whole,
        "times_real_time": (audio_s / seconds).tolist(),
        "synthetic": utterances is None,
    }


def _texts(
    voice: FlowVoice, languages: Sequence[str], utterances: Sequence[Utterance] | None
) -> Iterator[Inputs]:
    """The transcripts, or else random symbols; then the shortest text, and a long one."""
    rng, shape = np.random.default_rng(0), voice.shape
    known = [utterance for utterance in utterances or () if utterance.language in languages]
    if utterances is not None and not known:
        raise UserError(f"The check has no text in the model's languages: {', '.join(languages)}.")
    speakers = cycle(voice.speakers)
    for text, language in ((u.transcript, u.language) for u in known):
        try:
            symbols = voice.front_end.encode(text, language)
            yield voice.inputs(symbols, text, language, next(speakers))
        except TooLong:
            continue
    sizes = [] if known else [shape.typical_symbols] * _RANDOM_TEXTS
    for size, language in zip([*sizes, 1, min(200, shape.max_symbols)], cycle(languages)):
        symbols = rng.integers(len(voice.front_end.symbols), size=size).tolist()
        yield voice.inputs(symbols, "a " * (size // 4), language, next(speakers))


def describe_voice(about: Converted) -> list[str]:
    """Markdown that also reads well on a terminal."""
    check = about.check
    rows = [
        ("", "Export", about.form),
        ("---", "--:", "--:"),
        ("Size, MB", *(f"{size / 1e6:,.1f}" for size in check["bytes"])),
        ("Times real time", *(f"{speed:,.1f}" for speed in check["times_real_time"])),
    ]
    texts = "texts of random symbols" if check["synthetic"] else "texts"
    return [
        f"Checked in {about.runtime} on {check['clips']:,} {texts}: the spectrogram of its "
        f"speech changed by {check['changed']:.2%}.",
        "",
        *("| {:<15} | {:>9} | {:>9} |".format(*row) for row in rows),
    ]
