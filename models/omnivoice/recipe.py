"""OmniVoice: a Qwen3 backbone, attending both ways, fills in masked codec tokens."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn
from transformers import AutoTokenizer, Qwen2Tokenizer, Qwen3Model

from speechmill.base.errors import UserError
from speechmill.base.files import write_json
from speechmill.modeling.pretrained import fetch_pretrained, read_pretrained
from speechmill.modeling.recipe import require_attention
from speechmill.modeling.weights import blend_new_tokens, describe_pretrained, load_weights
from speechmill.recipe import Batch, Example, Measure, ModelSettings, Texts
from speechmill.synthesis import Speaker, TextCoverage, TextToSpeech
from speechmill.text.byte_bpe import train_byte_bpe
from speechmill.text.tokenizers import extend_bpe, load_tokenizer, spell_new_tokens

from .codec import Codec, HiggsCodec, MelCodec, codec_in
from .inference import LIMITS, OmniSpeaker, attach_tokenizer, open_export
from .model import ModelWithLoss, backbone_config, loss_names
from .options import DOWNLOADS, MODEL_TYPE, Options
from .pace import Pace
from .sequences import (
    CONTROLS,
    FLEX_BLOCK,
    LANGUAGE_IDS,
    NO_LABEL,
    Prefix,
    draw_row,
    language_id,
    lay_out,
)
from .upstream import OmniVoice, OmniVoiceConfig
from .voices import Voices


def _start(settings: ModelSettings, options: Options) -> Path | None:
    """The small files of the model that training starts from."""
    if settings.pretrained:
        return describe_pretrained(settings.pretrained, MODEL_TYPE)[0]
    if options.backbone:
        return describe_pretrained(options.backbone, "qwen3", "model.backbone")[0]
    return None


def _given_codec(settings: ModelSettings, options: Options) -> Codec | None:
    """None where one is fitted to the corpus."""
    codebooks = len(options.codebook_weights)
    if options.codec:
        folder = fetch_pretrained(options.codec, DOWNLOADS["codec"], "model.codec")
        return HiggsCodec(folder, codebooks)
    if not settings.pretrained:
        return None
    if codec := codec_in(fetch_pretrained(settings.pretrained), codebooks):
        return codec
    raise UserError(f"model.codec: {settings.pretrained} has no codec in its folder, so name it.")


class Omni(TextToSpeech):
    lora_targets = r".*\.([qkvo]|gate|up|down)_proj"
    lora_trained = r".*(embed_tokens|audio_embeddings|audio_heads)\..*"

    def __init__(self, settings: ModelSettings, tokenizer: Path) -> None:
        super().__init__(settings, tokenizer)
        self._options = Options.model_validate(settings.model)
        self._folder = tokenizer
        self._tokenizer = load_tokenizer(tokenizer)
        self._prefix = Prefix(self._tokenizer)
        self._codec = _given_codec(settings, self._options) or MelCodec.load(tokenizer)
        self._voices = Voices.load(tokenizer)
        self.sample_rate = self._codec.shape.sample_rate
        self.features_want_gpu = isinstance(self._codec, HiggsCodec)
        self._may_flex = settings.batch.pack and settings.train.attention == "auto"

    @classmethod
    def write_tokenizer(cls, settings: ModelSettings, texts: Texts, out: Path) -> Measure:
        options = Options.model_validate(settings.model)
        sentences = [*chain.from_iterable(texts.values())]
        if start := _start(settings, options):
            tokenizer = read_pretrained(AutoTokenizer, start)
        else:
            often = ["None", *map(language_id, texts)] * max(len(sentences) // len(texts), 2)
            blank, size = Qwen2Tokenizer().backend_tokenizer, settings.tokenizer.vocab_size
            tokenizer = Qwen2Tokenizer(**train_byte_bpe(blank, chain(sentences, often), size))
        tokenizer.add_tokens(CONTROLS, special_tokens=True)
        tokenizer.save_pretrained(out)
        if start and (new_tokens := settings.tokenizer.new_tokens):
            extended = extend_bpe(tokenizer.backend_tokenizer, sentences, new_tokens)
            extended.save(str(out / "tokenizer.json"))
        TextCoverage.of(texts).save(out)
        codec, prefix = _given_codec(settings, options), Prefix(load_tokenizer(out))
        mel = MelCodec.spectrogram(options.fitted_codec)
        around = max(len(prefix.ids(language, "")) for language in (None, *texts))
        return Measure(
            extra_tokens=around + options.voice_frames,
            tokens_per_second=codec.shape.frame_rate if codec else mel.sample_rate / mel.hop,
            max_duration_s=options.max_seconds,
        )

    @classmethod
    def study_audio(
        cls, settings: ModelSettings, read: Callable[[int], Iterator[Example]], out: Path
    ) -> None:
        options = Options.model_validate(settings.model)
        mel = MelCodec.spectrogram(options.fitted_codec)
        Pace.fit(read(mel.sample_rate)).save(out)
        if not (codec := _given_codec(settings, options)):
            waveforms = (example.audio for example in read(mel.sample_rate))
            shape = len(options.codebook_weights), options.fitted_codec.codes
            codec = MelCodec.fit(mel, waveforms, *shape)
            codec.save(out)
        if options.voice_frames:
            Voices.fit(read(codec.shape.sample_rate), codec, options.voice_frames).save(out)

    def features(self, waveform: np.ndarray) -> np.ndarray:
        return self._codec.encode(waveform, self.feature_device).short().numpy()

    def collate(self, examples: Sequence[Example], rng: np.random.Generator) -> Batch:
        rows = [
            draw_row(
                example.audio if example.audio.ndim == 2 else self.features(example.audio),
                example.utterance.transcript,
                example.utterance.language,
                self._prefix,
                self._codec.shape.codes,
                self._options,
                rng,
                self._voices.draw(example.utterance, rng) if self._voices else None,
            )
            for example in examples
        ]
        multiple = FLEX_BLOCK if self._may_flex else 1
        tensors = lay_out(rows, packed=self.settings.batch.pack, multiple=multiple)
        counts = (tensors["labels"] != NO_LABEL).sum((0, 1)).tolist()
        return Batch(tensors, dict(zip(loss_names(len(counts)), counts, strict=True)))

    def build(self) -> ModelWithLoss:
        train = self.settings.train
        hint = "auto uses flex attention for packed batches on a GPU."
        require_attention(self.settings, "sdpa", "auto", hint=hint)
        if train.dropout and self._may_flex:
            raise UserError("train.dropout: flex attention has none. Set train.attention to sdpa.")
        voice = self._pretrained() if self.settings.pretrained else self._untrained()
        if start := _start(self.settings, self._options):
            old = read_pretrained(AutoTokenizer, start).backend_tokenizer
            blend_new_tokens(voice.llm, spell_new_tokens(old, self._tokenizer))
        for layer in voice.llm.layers:
            layer.self_attn.attention_dropout = train.dropout or 0.0
        voice.config.llm_config = voice.llm.config
        voice.config.audio_codebook_weights = [*self._options.codebook_weights]
        line = math.ceil((self.settings.batch.max_tokens or 0) / FLEX_BLOCK) * FLEX_BLOCK
        return ModelWithLoss(voice, may_flex=self._may_flex, line=line)

    def _pretrained(self) -> Any:
        shape, name = self._codec.shape, self.settings.pretrained or ""
        voice = load_weights(OmniVoice, fetch_pretrained(name), train=True)
        books, codes = voice.config.num_audio_codebook, voice.config.audio_mask_id
        weights = self._options.codebook_weights
        if (books, codes) != (shape.codebooks, shape.codes) or books != len(weights):
            raise UserError(
                f"pretrained: {name} has {books} codebooks of {codes} codes, and so must "
                "model.codec and model.codebook_weights."
            )
        return voice

    def _untrained(self) -> Any:
        options, shape = self._options, self._codec.shape
        if options.backbone:
            backbone = load_weights(
                Qwen3Model, fetch_pretrained(options.backbone, DOWNLOADS["backbone"])
            )
        else:
            backbone = Qwen3Model(backbone_config(options, self._tokenizer.get_vocab_size()))
        if backbone.config.vocab_size <= shape.codes:  # Audio tokens are looked up as text too.
            backbone.resize_token_embeddings(shape.codes + 1, mean_resizing=False)
        weights = [*options.codebook_weights]
        config = OmniVoiceConfig(
            shape.codes + 1, shape.codes, len(weights), weights, backbone.config
        )
        return OmniVoice(config, backbone)

    def loss_weights(self, step: int) -> Mapping[str, float]:
        weights = self._options.codebook_weights
        named = zip(loss_names(len(weights)), weights, strict=True)
        return {name: weight / sum(weights) for name, weight in named}

    def groups(self, model: Any) -> Mapping[str, Sequence[nn.Module]]:
        voice = model.voice
        return {
            "vocabulary": [voice.llm.embed_tokens],
            "audio": [voice.audio_embeddings, voice.audio_heads],
            "backbone": [*voice.llm.layers, voice.llm],
        }

    def blocks(self, model: Any) -> Sequence[nn.Module]:
        return [*model.voice.llm.layers]

    def speaker(self, model: Any) -> Speaker:
        voice, languages = model.voice, TextCoverage.load(self._folder).languages
        if not voice.text_tokenizer:
            attach_tokenizer(voice, self._folder)
        pace, longest_s = Pace.load(self._folder), self._options.max_seconds
        speaker = OmniSpeaker(voice, self._codec, pace, languages, longest_s, self.sample_rate)
        return replace(speaker, voices=self._voices, spread_text=self._options.spread_text)

    def export(self, model: Any, out: Path) -> None:
        model.voice.save_pretrained(out)
        read_pretrained(AutoTokenizer, self._folder).save_pretrained(out)
        self._codec.save(out)
        voices = self._voices and self._voices.for_export()
        for known in (TextCoverage.load(self._folder), Pace.load(self._folder), voices):
            if known:
                known.save(out)
        limits = {"max_seconds": self._options.max_seconds, "language_ids": LANGUAGE_IDS}
        limits["spread_text"] = self._options.spread_text
        scored = self.settings.evaluate
        sampling = {"steps": scored.steps, "guidance": scored.guidance}
        write_json(out / LIMITS, {"format_version": 1, **limits, "sampling": sampling})

    @classmethod
    def load(cls, folder: Path, device: torch.device) -> Speaker:
        return open_export(folder, device)
