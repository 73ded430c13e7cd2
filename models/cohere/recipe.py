"""Cohere Transcribe: a Fast-Conformer encoder and a Transformer decoder."""

from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn
from transformers import (
    CohereAsrFeatureExtractor,
    CohereAsrForConditionalGeneration,
    CohereAsrProcessor,
    GenerationConfig,
)
from transformers.models.cohere_asr.processing_cohere_asr import LANGUAGES

from speechmill.base.files import read_json
from speechmill.modeling.collation import encode_transcripts, pad_rows
from speechmill.modeling.frozen import split_layers
from speechmill.modeling.losses import collate_ctc, collate_labels
from speechmill.modeling.pretrained import fetch_pretrained, read_pretrained
from speechmill.modeling.recipe import require_attention
from speechmill.modeling.weights import grow_vocabulary
from speechmill.recipe import Batch, Example, ModelSettings, SpeechToText
from speechmill.text.tokenizers import control_id, load_tokenizer

from .inference import CohereTranscriber, generate
from .layouts import drop_remote_code, listed_languages, load_model, read_config, save_model
from .model import ModelWithLoss, initialise, log_mel, new_config
from .options import Options
from .prompt import END, PAD, PROMPT_TOKENS, START, known_languages, prompt_ids
from .tokenizer import CohereTokenizer

_FEWEST_FRAMES = 16  # BatchNorm needs two values, after subsampling by 8.


class Cohere(CohereTokenizer, SpeechToText):
    lora_targets = r".*\.([qkvo]_proj|linear[12]|fc[12])"
    lora_trained = r".*(embed_tokens|proj_out|ctc)\..*"  # New tokens have everything to learn.

    def __init__(self, settings: ModelSettings, tokenizer: Path) -> None:
        super().__init__(settings, tokenizer)
        self._options = Options.model_validate(settings.model)
        self._folder = tokenizer
        self._tokenizer = load_tokenizer(tokenizer)
        self._extractor = CohereAsrFeatureExtractor.from_pretrained(tokenizer)
        self._mel = log_mel(self._extractor)
        self._prompt = cache(lambda language: prompt_ids(self._tokenizer, language))
        self._pad, self._end = (control_id(self._tokenizer, token) for token in (PAD, END))

    def features(self, waveform: np.ndarray) -> np.ndarray:
        mel, frames = self._mel(self._dithered(waveform)[None], torch.tensor([len(waveform)]))
        return mel[0, : frames[0]].half().numpy()

    def _dithered(self, waveform: np.ndarray) -> torch.Tensor:
        """With the very noise that the stock extractor adds, which is seeded by the length."""
        noise = torch.randn(len(waveform), generator=torch.Generator().manual_seed(len(waveform)))
        return noise.mul_(self._extractor.dither).add_(torch.from_numpy(waveform))

    def collate(self, examples: Sequence[Example], rng: np.random.Generator) -> Batch:
        audio, lengths = self._pad_audio([example.audio for example in examples])
        texts = encode_transcripts(self._tokenizer, examples)
        prompts = [self._prompt(example.utterance.language) for example in examples]
        tensors = {
            "audio": audio,
            "lengths": lengths,
            **collate_labels(prompts, texts, end=self._end, pad=self._pad),
            **collate_ctc(texts),
        }
        counts = {"text": len(tensors["labels"])}
        if self._options.ctc_weight:
            counts["ctc"] = len(tensors["text"])
        return Batch(tensors, counts)

    def _pad_audio(self, clips: Sequence[np.ndarray]) -> tuple[torch.Tensor, torch.Tensor]:
        if self.stores_frozen and clips[0].ndim == 2:
            return pad_rows(clips, 2)
        if any(clip.ndim == 2 for clip in clips):
            rows = [clip if clip.ndim == 2 else self.features(clip) for clip in clips]
            # The STFT gives one frame more.
            return pad_rows(rows, max(_FEWEST_FRAMES, 1 + max(map(len, rows))))
        rows = [self._dithered(clip).numpy() for clip in clips]
        return pad_rows(rows, (_FEWEST_FRAMES - 1) * self._extractor.hop_length)

    def build(self) -> ModelWithLoss:
        train, size = self.settings.train, self._tokenizer.get_vocab_size()
        tokens = {
            "pad_token_id": self._pad,
            "eos_token_id": self._end,
            "bos_token_id": control_id(self._tokenizer, START),
            "decoder_start_token_id": control_id(self._tokenizer, "▁"),
        }
        folder = self.settings.pretrained and fetch_pretrained(self.settings.pretrained)
        config = read_config(folder) if folder else new_config(self._options, vocab_size=size)
        config.update(tokens)
        if train.dropout is not None:
            rates = ("dropout", "activation_dropout", "attention_dropout")
            encoder: Any = config.encoder_config
            encoder.update(dict.fromkeys(rates, train.dropout))
            config.attention_dropout = train.dropout
        require_attention(self.settings, "sdpa", "eager", hint="Others lack relative positions.")
        if folder:
            asr = load_model(folder, config)
            grow_vocabulary(asr, size)
        else:
            asr = CohereAsrForConditionalGeneration(config)
            initialise(asr)
        asr.set_attn_implementation(train.attention)
        asr.generation_config = GenerationConfig(**tokens)
        return ModelWithLoss(asr, log_mel(self._extractor), self._options, self.settings)

    def loss_weights(self, step: int) -> Mapping[str, float]:
        return {"ctc": self._options.ctc_weight}

    def groups(self, model: Any) -> Mapping[str, Sequence[nn.Module]]:
        encoder, decoder = model.asr.model.encoder, model.asr.model.decoder
        return {
            "front_end": [encoder.subsampling],
            "encoder": [*encoder.layers],
            "positions": [decoder.pos_emb],
            "vocabulary": [decoder.embed_tokens, model.asr.proj_out],
            "decoder": [*decoder.layers, decoder],
        }

    def blocks(self, model: Any) -> Sequence[nn.Module]:
        return [*model.asr.model.encoder.layers, *model.asr.model.decoder.layers]

    def frozen_layers(self, model: Any) -> Sequence[nn.Module]:
        encoder = model.asr.model.encoder
        return [encoder.subsampling, *split_layers(encoder.layers, model.top_layers)[0]]

    def frozen_output(
        self, model: Any, tensors: Mapping[str, torch.Tensor]
    ) -> tuple[torch.Tensor, torch.Tensor]:
        return model.frozen_output(tensors["audio"], tensors["lengths"])

    def predict(self, model: Any, tensors: Mapping[str, torch.Tensor]) -> list[str]:
        encoded = model.encode(tensors["audio"], tensors["lengths"])
        return generate(model.asr, self._tokenizer, encoded, tensors["inputs"][:, :PROMPT_TOKENS])

    def export(self, model: Any, out: Path) -> None:
        save_model(model.asr, out, self._trained_languages())
        read_pretrained(CohereAsrProcessor, self._folder).save_pretrained(out)
        drop_remote_code(out)

    def _trained_languages(self) -> set[str]:
        """The corpus's and the pretrained model's, which by default are the released one's."""
        tokens, report = known_languages(self._tokenizer), self._folder / "report.json"
        if not self.settings.pretrained or not report.exists():
            return tokens
        before = listed_languages(fetch_pretrained(self.settings.pretrained)) or LANGUAGES
        return tokens & {*before, *read_json(report)["languages"]}

    @classmethod
    def load(cls, folder: Path, device: torch.device) -> CohereTranscriber:
        return CohereTranscriber(folder, device)
