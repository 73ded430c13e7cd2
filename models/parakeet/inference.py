"""Runs a NeMo archive: NeMo's features and networks, with the library's search and likelihoods."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor

from speechmill.modeling.collation import pad_rows
from speechmill.modeling.stock.parakeet import State, on_arrays
from speechmill.runtimes.parakeet.heads import Heads
from speechmill.runtimes.parakeet.pieces import Pieces
from speechmill.runtimes.parakeet.transcribers import Parts, Transducer

from .archive import LANGUAGE_BIASES, find_model, read_config, read_pieces
from .model import full_precision, last_norm
from .upstream import restore_model


def decode(decoder: Any, encoded: Tensor, frames: Tensor) -> list[str]:
    """With NeMo's own search, for the dev set."""
    with full_precision(encoded):
        hypotheses = decoder.rnnt_decoder_predictions_tensor(encoded.float(), frames)
    return [" ".join(hypothesis.text.split()) for hypothesis in hypotheses]


class ParakeetTranscriber(Transducer):
    def __init__(self, place: Path, device: torch.device) -> None:
        """`place` is an export, another folder with one archive, or an archive."""
        file = find_model(place, (".nemo",))
        config, asr = read_config(file), restore_model(file, device)
        self._asr, self._device = asr, device
        self._offsets: dict[str, Tensor] = {}
        if (place / LANGUAGE_BIASES).exists():  # One archive then serves for all its languages.
            for language, bias in load_file(place / LANGUAGE_BIASES, str(device)).items():
                self._offsets[language] = asr.joint.enc.weight @ (bias - last_norm(asr).bias)
        # A model from elsewhere does not say what it knows.
        languages = sorted(self._offsets) or config.get("speechmill", {}).get("languages")
        punctuation = "".join(asr.decoding.supported_punctuation or ())
        pieces = Pieces.from_sentencepiece(read_pieces(file, config), punctuation)
        front_end = asr.cfg.preprocessor
        frame_s = front_end.window_stride * asr.encoder.subsampling_factor
        parts = Parts(place, self._encode, pieces, front_end.sample_rate, frame_s, languages, False)
        super().__init__(parts, self._heads)

    @torch.inference_mode()
    def _encode(self, waveforms: Sequence[np.ndarray]) -> list[np.ndarray]:
        shortest = 2 * self._asr.preprocessor.featurizer.hop_length  # For a standard deviation.
        audio, lengths = pad_rows([np.asarray(wave, np.float32) for wave in waveforms], shortest)
        encoded, frames = self._asr(
            input_signal=audio.to(self._device),
            input_signal_length=lengths.clamp(min=shortest).to(self._device),
        )
        with full_precision(encoded):
            rows = self._asr.joint.enc(encoded.mT.float()).cpu().numpy()
        return [row[:count] for row, count in zip(rows, frames.tolist(), strict=True)]

    def _heads(self, language: str) -> Heads:
        decoder, joint = self._asr.decoder, self._asr.joint

        def predict(tokens: Tensor, state: State) -> tuple[Tensor, State]:
            output, state = decoder.predict(tokens, state, add_sos=False)
            return joint.pred(output), state

        def join(frames: Tensor, predicted: Tensor) -> Tensor:
            return joint.joint_net(frames + predicted + self._offsets.get(language, 0.0))

        return Heads(
            *on_arrays(predict, join, self._device),
            (2, decoder.pred_rnn_layers, decoder.pred_hidden),
            decoder.blank_idx,
            list(self._asr.cfg.decoding.get("durations") or ()),
        )
