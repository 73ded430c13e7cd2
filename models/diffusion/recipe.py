"""Text to speech by flow matching over mel frames."""

import math
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import save_model
from tokenizers import Tokenizer, processors
from torch import nn
from transformers import AutoModelForTextEncoding, AutoTokenizer

from speechmill.audio.spectrogram import Mel
from speechmill.base.errors import UserError
from speechmill.base.files import write_json
from speechmill.corpus.speakers import Speakers
from speechmill.corpus.store import Corpus
from speechmill.modeling.pretrained import fetch_pretrained, read_pretrained
from speechmill.modeling.recipe import require_attention
from speechmill.modeling.weights import load_weights
from speechmill.recipe import Batch, Example, Measure, ModelSettings, Texts
from speechmill.synthesis import Speaker, TextCoverage, TextToSpeech
from speechmill.text.front_end import FrontEnd
from speechmill.text.tokenizers import control_id, load_tokenizer, train_bpe

from . import sound
from .examples import AlignedExamples, too_short
from .inference import CONFIG, ENCODER, VOCODER, WEIGHTS, Flow, build_flow, open_export, speaker_of
from .layers import PretrainedEncoder
from .options import DOWNLOADS, MODEL_TYPE, Options
from .unaligned import UnalignedExamples
from .vocos import Vocos

_END = "<|end|>"
_PITCH_WEIGHT = 0.15
_TOO_SHORT = "Clips too short for their text, from which nothing is learnt"


def _fetch(options: Options, key: str) -> Path:
    return fetch_pretrained(getattr(options, key), DOWNLOADS[key], f"model.{key}")


def _not_an_encoder(options: Options) -> UserError:
    return UserError(
        f"model.text_encoder: {options.text_encoder} is not a text encoder with safetensors "
        "weights and a tokenizer. Name one such as FacebookAI/xlm-roberta-base."
    )


class Diffusion(TextToSpeech):
    lora_targets = r"(text_|frame_)?layers\..*\.(query|key|value|out|feed_forward\.[02])"

    def __init__(self, settings: ModelSettings, tokenizer: Path) -> None:
        super().__init__(settings, tokenizer)
        self._options = options = Options.model_validate(settings.model)
        self._folder = tokenizer
        kind = AlignedExamples if options.aligned else UnalignedExamples
        self._examples = kind(options, tokenizer)
        self.sample_rate = sound.Sound.load(tokenizer).mel.sample_rate

    @classmethod
    def write_tokenizer(cls, settings: ModelSettings, texts: Texts, out: Path) -> Measure:
        if settings.pretrained:
            raise UserError(
                "pretrained: the diffusion recipe has no released model. Name a text encoder in "
                "model.text_encoder; to go on from your own model, set train.warm_start."
            )
        options = Options.model_validate(settings.model)
        if options.text_encoder:
            try:
                loaded = read_pretrained(AutoTokenizer, _fetch(options, "text_encoder"))
                tokenizer: Tokenizer = loaded.backend_tokenizer
            except (ValueError, OSError, AttributeError):
                raise _not_an_encoder(options) from None
        else:
            sentences = chain.from_iterable(texts.values())
            tokenizer = train_bpe(sentences, settings.tokenizer.vocab_size, ["<unk>", _END])
            end = [(_END, control_id(tokenizer, _END))]  # So that no text is empty.
            tokenizer.post_processor = processors.TemplateProcessing(f"$A {_END}", None, end)
        tokenizer.save(str(out / "tokenizer.json"))
        if not (around := len(load_tokenizer(out).encode("").ids)):
            raise _not_an_encoder(options)
        TextCoverage.of(texts).save(out)
        if options.aligned:
            own = options.pronunciations
            FrontEnd.fit(texts, phonemes=options.phonemes, pronunciations=own).save(out)
        return Measure(around, 0.0, options.max_text_tokens, options.max_seconds)

    @classmethod
    def study_audio(
        cls, settings: ModelSettings, read: Callable[[int], Iterator[Example]], out: Path
    ) -> None:
        options = Options.model_validate(settings.model)
        if options.vocoder:
            mel = Vocos(_fetch(options, "vocoder")).mel
        else:
            mel = Mel.for_griffin_lim(options.sample_rate, options.frame_rate, options.mel_bins)
        sound.Sound.fit(mel, (example.audio for example in read(mel.sample_rate))).save(out)

    @classmethod
    def study_corpus(cls, settings: ModelSettings, corpus: Corpus, out: Path) -> None:
        if (options := Options.model_validate(settings.model)).aligned:
            released = Speakers.load(out) if (out / Speakers.FILE).exists() else Speakers()
            released.with_those_of(corpus, options.max_speakers).save(out)

    @classmethod
    def review_corpus(
        cls, settings: ModelSettings, corpus: Corpus, texts: Texts, tokenizer: Path
    ) -> Iterator[tuple[str, str]]:
        if Options.model_validate(settings.model).aligned:
            yield from ((_TOO_SHORT, name) for name in too_short(corpus, tokenizer))

    def features(self, waveform: np.ndarray) -> np.ndarray:
        return self._examples.features(waveform)

    def collate(self, examples: Sequence[Example], rng: np.random.Generator) -> Batch:
        return self._examples.collate(examples, rng)

    def build(self) -> Flow:
        require_attention(self.settings, "sdpa")
        options, dropout = self._options, self.settings.train.dropout or 0.0
        encoder = PretrainedEncoder(self._pretrained_encoder()) if options.text_encoder else None
        return build_flow(options, self._folder, encoder, dropout)

    def _pretrained_encoder(self) -> nn.Module:
        folder = _fetch(self._options, "text_encoder")
        try:
            model = load_weights(AutoModelForTextEncoding, folder, unused="pooler.")
        except (ValueError, OSError):
            raise _not_an_encoder(self._options) from None
        positions = getattr(model.config, "max_position_embeddings", math.inf) - 2  # RoBERTa's.
        if self._options.max_text_tokens > positions:
            raise UserError(f"model.max_text_tokens: this text encoder takes at most {positions}.")
        return model

    def loss_weights(self, step: int) -> Mapping[str, float]:
        return {"duration": self._options.duration_weight, "pitch": _PITCH_WEIGHT}

    def groups(self, model: Any) -> Mapping[str, Sequence[nn.Module]]:
        reader = [*model.encoder.layers, model.encoder] if model.encoder else [*model.text_layers]
        return {
            "text_encoder": reader,
            "duration": [model.duration],
            "flow": [*self.blocks(model), model]
            if self._options.aligned
            else [*model.layers, model],
        }

    def blocks(self, model: Any) -> Sequence[nn.Module]:
        own = [*model.text_layers, *model.frame_layers] if self._options.aligned else []
        return [*(model.encoder.layers if model.encoder else []), *own, *model.layers]

    def _vocoder(self) -> Vocos | None:
        return Vocos(_fetch(self._options, "vocoder")) if self._options.vocoder else None

    def speaker(self, model: Any) -> Speaker:
        sampling = self.settings.evaluate.sampling()
        return speaker_of(model, self._options, self._folder, self._vocoder(), sampling)

    def export(self, model: Any, out: Path) -> None:
        options = self._options.model_dump()
        if self._options.text_encoder:
            model.encoder.model.config.save_pretrained(out / ENCODER)
            options["text_encoder"] = ENCODER
        if vocoder := self._vocoder():
            vocoder.export(out / VOCODER)
            options["vocoder"] = VOCODER
        config = {"format_version": 1, "model_type": MODEL_TYPE, "options": options}
        files = [TextCoverage.FILE, sound.FILE]
        if self._options.aligned:
            config["sampling"] = self.settings.evaluate.model_dump(include={"steps", "guidance"})
            files += [*FrontEnd.FILES, Speakers.FILE]
        if self._options.text_encoder or not self._options.aligned:
            files.append("tokenizer.json")
        write_json(out / CONFIG, config)
        save_model(model, str(out / WEIGHTS))
        for file in files:
            shutil.copyfile(self._folder / file, out / file)

    @classmethod
    def load(cls, folder: Path, device: torch.device) -> Speaker:
        return open_export(folder, device)
