"""A `ctc` model to one ONNX graph, from a waveform to log-probabilities.

That is the layout of sherpa-onnx's Omnilingual models. sherpa-onnx scales each clip to unit
variance first, so it serves only an encoder whose own extractor does the same.
"""

import shutil
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import ParakeetFeatureExtractor, WhisperFeatureExtractor

from speechmill.conversion.forms import is_int8
from speechmill.conversion.graphs import MelPower, finish, trace, write_tokens
from speechmill.conversion.stock.calls import search_of
from speechmill.params.recipes import import_from
from speechmill.runtimes.converted import Converted
from speechmill.runtimes.ctc_decoding import BLANK, SPACE


class _WhisperFeatures(nn.Module):
    def __init__(self, extractor: Any) -> None:
        super().__init__()
        self.edge, filters = extractor.n_fft // 2, torch.from_numpy(extractor.mel_filters.T)
        window = torch.hann_window(extractor.n_fft)
        self.power = MelPower(window, extractor.n_fft, extractor.hop_length, filters)

    def forward(self, waveform: Tensor) -> Tensor:
        padded = functional.pad(waveform[:, None], (self.edge, self.edge), "reflect")[:, 0]
        mel = self.power(padded)[..., :-1].clamp(min=1e-10).log10()
        return (torch.maximum(mel, mel.max() - 8) + 4) / 4


class _ParakeetFeatures(nn.Module):
    def __init__(self, extractor: Any) -> None:
        super().__init__()
        self.edge, self.preemphasis = extractor.n_fft // 2, extractor.preemphasis or 0.0
        window = torch.hann_window(extractor.win_length, periodic=False)
        self.power = MelPower(window, extractor.n_fft, extractor.hop_length, extractor.mel_filters)

    def forward(self, waveform: Tensor) -> Tensor:
        waveform = waveform - self.preemphasis * functional.pad(waveform, (1, -1))
        power = self.power(functional.pad(waveform, (self.edge, self.edge)))[..., :-1]
        mel = (power.transpose(1, 2) + 2**-24).log()
        return (mel - mel.mean(1, keepdim=True)) / (mel.std(1, keepdim=True) + 1e-5)


class _UnitVariance(nn.Module):
    def forward(self, waveform: Tensor) -> Tensor:
        centred = waveform - waveform.mean()
        return centred / ((centred * centred).mean() + 1e-7).sqrt()


class _Graph(nn.Module):
    def __init__(self, features: nn.Module, asr: nn.Module) -> None:
        super().__init__()
        self.features, self.asr = features, asr

    def forward(self, waveform: Tensor) -> Tensor:
        return self.asr(self.features(waveform)).logits.log_softmax(-1)


def convert_ctc(
    folder: Path, form: str, out: Path, scratch: Path, code: Path, model: Any
) -> Converted:
    """`code` is the recipe's folder, and `model` what it loaded from `folder`."""
    encoder = import_from(code, "encoders").open_encoder(folder, str(folder))
    extractor = encoder.extractor
    if isinstance(extractor, WhisperFeatureExtractor):
        features: nn.Module = _WhisperFeatures(extractor)
    elif isinstance(extractor, ParakeetFeatureExtractor):
        features = _ParakeetFeatures(extractor)
    else:
        features = _UnitVariance() if extractor.do_normalize else nn.Identity()
    asr = encoder.load(folder)
    asr.set_attn_implementation("eager")
    trace(_Graph(features, asr), "log_probabilities", scratch / "model.onnx")
    finish(scratch / "model.onnx", out / "model.onnx", int8=is_int8(form))
    write_tokens(({BLANK: "<blk>", SPACE: "▁"}.get(t, t) for t in model.vocabulary), out)
    if search := search_of(folder, len(model.vocabulary)):
        shutil.copyfile(folder / search["file"], out / search["file"])
    in_sherpa = isinstance(features, _UnitVariance) and model.blank == 0
    settings = {
        "frames_per_second": model.frames_per_second,
        "search": search,
        "sherpa_onnx": in_sherpa,
    }
    runtime = "sherpa-onnx" if in_sherpa and not search else "onnxruntime"
    languages = model.languages and {language: language for language in model.languages}
    return Converted(form, "ctc", runtime, model.window_s, languages, settings, model.sample_rate)
