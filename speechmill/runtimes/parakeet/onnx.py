"""Parakeet's networks in ONNX Runtime."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path

import numpy as np

from speechmill.runtimes.converted import Converted, open_session, read_tokens
from speechmill.runtimes.parakeet.heads import MOST_TOKENS_PER_FRAME, Heads
from speechmill.runtimes.parakeet.pieces import Pieces
from speechmill.runtimes.parakeet.transcribers import CtcParakeet, Parts, Transducer


def open_onnx_parakeet(folder: Path, about: Converted, gpu: int | None) -> Transducer | CtcParakeet:
    settings, is_ctc, size = about.settings, about.kind == "parakeet_ctc", len(read_tokens(folder))
    features = open_session(folder / "features.onnx", gpu)
    encoder = open_session(folder / ("model.onnx" if is_ctc else "encoder.onnx"), gpu)

    def encode(waveforms: Sequence[np.ndarray]) -> list[np.ndarray]:
        """One clip at a time, which spends nothing on padding."""
        clips = []
        for waveform in waveforms:
            padded = np.pad(waveform, (0, max(settings["fewest_samples"] - len(waveform), 0)))
            (mel,) = features.run(None, {"waveform": padded[None].astype(np.float32)})
            inputs = {"audio_signal": mel, "length": np.array([mel.shape[2]], np.int64)}
            (encoded,), (frames,) = encoder.run(None, inputs)
            clips.append(np.ascontiguousarray((encoded if is_ctc else encoded.T)[:frames]))
        return clips

    if (file := folder / "tokenizer.model").exists():
        pieces = Pieces.from_sentencepiece(file.read_bytes(), settings["punctuation"])
    else:
        pieces = Pieces.from_tokenizer(folder / "tokenizer.json", size)
    languages, keeps_to_script = list(about.languages or ()), settings.get("keeps_to_script", False)
    rate, frame_s = about.sample_rate, settings["frame_s"]
    parts = Parts(folder, encode, pieces, rate, frame_s, languages or None, keeps_to_script)
    if is_ctc:
        return CtcParakeet(parts, settings["blank"])

    # These run once for each token, which is too little work to send to a GPU.
    decoder, open_joiner = open_session(folder / "decoder.onnx", None), cache(open_session)
    names, (layers, _, width) = [given.name for given in decoder.get_inputs()], settings["state"]
    takes_one = decoder.get_inputs()[-1].shape[1] == 1  # As NeMo exports it.

    def predict(tokens: np.ndarray, states: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if takes_one and len(tokens) > 1:
            rows = map(predict, tokens[:, None], states[:, None])
            predicted, states = map(np.concatenate, zip(*rows, strict=True))
            return predicted, states
        ids = tokens[:, None].astype(np.int32)
        values = ids, np.ones(len(ids), np.int32), *states.transpose(1, 2, 0, 3).copy()
        predicted, _, *state = decoder.run(None, dict(zip(names, values, strict=True)))
        return predicted[..., 0], np.stack(state).transpose(2, 0, 1, 3)

    def heads(language: str) -> Heads:
        name = f"joiner.{language}" if settings["by_language"] else "joiner"
        joiner = open_joiner(folder / f"{name}.onnx", None)

        def join(frames: np.ndarray, predicted: np.ndarray) -> np.ndarray:
            inputs = {"encoder_outputs": frames[..., None], "decoder_outputs": predicted[..., None]}
            return joiner.run(None, inputs)[0][:, 0, 0]

        blank = settings.get("blank", size - 1)
        most = settings.get("most_per_frame", MOST_TOKENS_PER_FRAME)
        return Heads(predict, join, (2, layers, width), blank, settings["durations"], most)

    return Transducer(parts, heads)
