"""Whisper: a Transformer encoder over a fixed window of audio, and a Transformer decoder."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn
from transformers import (
    WhisperConfig,
    WhisperFeatureExtractor,
    WhisperForConditionalGeneration,
    WhisperProcessor,
    WhisperTokenizer,
)
from transformers.modeling_outputs import BaseModelOutput

from speechmill.base.errors import UserError
from speechmill.base.files import read_json
from speechmill.modeling.collation import encode_transcripts
from speechmill.modeling.frozen import split_layers
from speechmill.modeling.losses import collate_labels
from speechmill.modeling.pretrained import fetch_pretrained, read_pretrained
from speechmill.modeling.recipe import require_attention
from speechmill.modeling.weights import blend_new_tokens, load_weights, scale_to_inputs
from speechmill.modeling.whisper_order import put_in_stock_order
from speechmill.recipe import Batch, Example, ModelSettings, SpeechToText
from speechmill.text.tokenizers import load_tokenizer, spell_new_tokens

from .inference import WhisperTranscriber, generate
from .model import FRAMES_PER_SECOND, ModelWithLoss, draw_window, fill_window, log_mel, set_window
from .options import Options
from .prompt import is_english_only, language_token, prompts_by_language
from .tokenizer import WhisperTokenizerWriter, new_config
from .vocabulary import load_generation


class Whisper(WhisperTokenizerWriter, SpeechToText):
    lora_targets = r".*\.([qkv]_proj|out_proj|fc[12])"
    lora_trained: str | None = r".*embed_tokens\..*"  # New tokens have everything to learn.

    def __init__(self, settings: ModelSettings, tokenizer: Path) -> None:
        super().__init__(settings, tokenizer)
        self._options = Options.model_validate(settings.model)
        self._folder = tokenizer
        self._tokenizer = load_tokenizer(tokenizer)
        self._extractor = WhisperFeatureExtractor.from_pretrained(tokenizer)
        self._generation = load_generation(tokenizer)
        self._prompts = prompts_by_language(self._generation)

    def features(self, waveform: np.ndarray) -> np.ndarray:
        return log_mel(self._extractor, waveform).astype(np.float16)

    def collate(self, examples: Sequence[Example], rng: np.random.Generator) -> Batch:
        clips = [
            e.audio if e.audio.ndim == 2 else log_mel(self._extractor, e.audio) for e in examples
        ]
        texts = encode_transcripts(self._tokenizer, examples)
        prompts = [self._prompts[example.utterance.language] for example in examples]
        end = self._generation.eos_token_id
        window = None
        if self._options.window == "batch":
            window = draw_window(self._extractor, clips, self._options.full_window_share, rng)
        frames = [len(mel) for mel in clips]
        if self.settings.train.top_layers is not None:  # Stored output does not show them.
            frames = [int(e.utterance.duration_s * FRAMES_PER_SECOND) + 1 for e in examples]
        if self.stores_frozen and examples[0].audio.ndim == 2:
            window = len(clips[0])
        tensors = {
            "mel": fill_window(self._extractor, clips, window),
            "frames": torch.tensor(frames),
            **collate_labels(prompts, texts, end=end, pad=end),
        }
        return Batch(tensors, {"text": len(tensors["labels"])})

    def build(self) -> ModelWithLoss:
        train = self.settings.train
        require_attention(self.settings, "sdpa", "eager", hint="sdpa has FlashAttention's kernels.")
        if self._options.window == "batch" and self.settings.batch.auto:
            raise UserError(
                "batch: auto cannot measure a window that changes. Give caps under `batch`, or "
                "set model.window to longest."
            )
        if self._options.window == "batch" and self.stores_frozen:
            raise UserError(
                "features.precompute: the frozen layers' output depends on the window, so it must "
                "not change. Set model.window to longest."
            )
        names = ("bos", "eos", "pad", "decoder_start")
        settings = {f"{n}_token_id": getattr(self._generation, f"{n}_token_id") for n in names}
        # Every layer must take part in every pass.
        settings |= {"encoder_layerdrop": 0.0, "decoder_layerdrop": 0.0}
        settings |= dict.fromkeys(("suppress_tokens", "begin_suppress_tokens"))
        if train.dropout is not None:
            rates = ("dropout", "activation_dropout", "attention_dropout")
            settings |= dict.fromkeys(rates, train.dropout)
        if self.settings.pretrained:
            asr = self._load_pretrained(fetch_pretrained(self.settings.pretrained), settings)
        else:
            size = self._tokenizer.get_vocab_size()
            asr = WhisperForConditionalGeneration(
                new_config(self._options, vocab_size=size, **settings)
            )
            scale_to_inputs(asr)
        set_window(asr, self._extractor.chunk_length)
        asr.set_attn_implementation(train.attention)
        asr.generation_config = self._generation
        return ModelWithLoss(asr, self._options, self.settings)

    def _load_pretrained(self, folder: Path, settings: dict[str, Any]) -> Any:
        config = WhisperConfig.from_pretrained(folder)
        config.update(settings)
        asr = load_weights(WhisperForConditionalGeneration, folder, config=config)
        old = WhisperTokenizer.from_pretrained(folder).backend_tokenizer
        parts = spell_new_tokens(old, self._tokenizer)
        # A new language starts as the mean of the others, not of the letters of its token.
        languages = set(getattr(self._generation, "lang_to_id", {}).values())
        parts |= dict.fromkeys(languages & parts.keys(), sorted(languages - parts.keys()))
        blend_new_tokens(asr, parts)
        if self._options.keep_vocabulary and not parts:
            asr.model.decoder.embed_tokens.requires_grad_(False)
            self.lora_trained = None
        return asr

    def groups(self, model: Any) -> Mapping[str, Sequence[nn.Module]]:
        encoder, decoder = model.asr.model.encoder, model.asr.model.decoder
        return {
            "front_end": [encoder.conv1, encoder.conv2],
            "encoder": [*encoder.layers, encoder],
            "positions": [decoder.embed_positions],
            "vocabulary": [decoder.embed_tokens],
            "decoder": [*decoder.layers, decoder],
        }

    def blocks(self, model: Any) -> Sequence[nn.Module]:
        return [*model.asr.model.encoder.layers, *model.asr.model.decoder.layers]

    def frozen_layers(self, model: Any) -> Sequence[nn.Module]:
        encoder = model.asr.model.encoder
        frozen, _ = split_layers(encoder.layers, model.top_layers)
        return [encoder.conv1, encoder.conv2, encoder.embed_positions, *frozen]

    def frozen_output(
        self, model: Any, tensors: Mapping[str, torch.Tensor]
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """All of the window, since the decoder attends to its silence too."""
        states = model.frozen_output(tensors["mel"])
        return states, torch.full((len(states),), states.shape[1])

    def predict(self, model: Any, tensors: Mapping[str, torch.Tensor]) -> list[str]:
        prompts = tensors["inputs"][:, : len(next(iter(self._prompts.values())))]
        # Always at the whole window, as the export will be used. The last frame is silence.
        mel = tensors["mel"]
        if not self.stores_frozen:
            last = torch.arange(self._extractor.nb_max_frames).clamp(max=mel.shape[1] - 1)
            mel = mel[:, last.to(mel.device)]
        encoded = BaseModelOutput(model.encode(mel, tensors["frames"]))
        return generate(model.asr, self._tokenizer, encoded, tensors["frames"], prompts)

    def export(self, model: Any, out: Path) -> None:
        model.asr.save_pretrained(out)
        processor: Any = read_pretrained(WhisperProcessor, self._folder)
        processor.tokenizer.clean_up_tokenization_spaces = False  # Or it would change " ," to ",".
        processor.save_pretrained(out)
        generation = load_generation(out)
        generation.num_beams = 1  # Unless the model says, `pipeline` searches with five.
        generation.language = self._only_language()  # Or stock calls would guess among all 99.
        generation.save_pretrained(out)
        put_in_stock_order(out)

    def _only_language(self) -> str | None:
        """Its token, if the corpus has one language and the prompt names it."""
        report = self._folder / "report.json"
        trained = [*read_json(report)["languages"]] if report.exists() else []
        if len(trained) != 1 or is_english_only(self._generation):
            return None
        return language_token(trained[0])

    @classmethod
    def load(cls, folder: Path, device: torch.device) -> WhisperTranscriber:
        return WhisperTranscriber(folder, device)
