"""Runs an export, or a wav2vec2 model with a CTC head from elsewhere."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from transformers import Wav2Vec2CTCTokenizer

from speechmill.base.errors import UserError
from speechmill.evaluation.transcriber import CtcTranscriber
from speechmill.modeling.collation import pad_rows
from speechmill.recipe import require_languages
from speechmill.runtimes.ctc_decoding import BLANK, TextDecoder, read_decoding
from speechmill.text.terms import Terms

from .encoders import open_encoder
from .vocabulary import stock_tokens

_WINDOW_S = 30.0  # For an encoder with no limit of its own.


def log_probabilities(logits: Tensor, frames: Tensor) -> list[np.ndarray]:
    rows = logits.float().log_softmax(-1).cpu().numpy()
    return [row[:count] for row, count in zip(rows, frames.tolist(), strict=True)]


class CTCTranscriber(CtcTranscriber):
    takes_terms = True

    def __init__(self, folder: Path, device: torch.device) -> None:
        self._folder, self._encoder = folder, open_encoder(folder, str(folder))
        if not (folder / "vocab.json").exists() or (folder / "merges.txt").exists():
            raise UserError(f"{folder} has no CTC head. Name it as `pretrained`, and train one.")
        stock = Wav2Vec2CTCTokenizer.from_pretrained(folder)
        if stock.target_lang:
            raise UserError(
                f"{folder} has an adapter for each language, which Speechmill does not choose "
                "among. Name it as `pretrained`, and fine-tune it."
            )
        self._asr = self._encoder.load(folder).to(device).eval()
        self.sample_rate: int = self._encoder.extractor.sampling_rate
        self.window_s: float = self._encoder.max_duration_s or _WINDOW_S
        self.frames_per_second = self._encoder.frames_per_second
        self.vocabulary = stock_tokens(stock, self._asr.lm_head.out_features)
        self.blank = self.vocabulary.index(BLANK)
        self.languages, self.search = read_decoding(folder)
        self.decode = TextDecoder(folder, self.vocabulary)

    @torch.inference_mode()
    def log_probabilities(self, waveforms: Sequence[np.ndarray]) -> list[np.ndarray]:
        """[frames, vocabulary] for each clip of up to `window_s`, in natural logarithms."""
        padded = pad_rows([self._encoder.inputs(waveform) for waveform in waveforms])
        inputs, lengths = (tensor.to(self._asr.device) for tensor in padded)
        logits = self._encoder.logits(self._asr, inputs, lengths, None)
        return log_probabilities(logits, self._encoder.frames(lengths))

    def decode_frames(
        self,
        clips: Sequence[np.ndarray],
        languages: Sequence[str],
        beams: int = 1,
        terms: Terms = (),
    ) -> list[str]:
        if self.languages is not None:
            require_languages(languages, self.languages, self._folder)
        search = replace(self.search, beams=max(beams, self.search.beams))
        return [self.decode(frames, search, terms) for frames in clips]
