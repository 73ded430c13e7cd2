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
from speechmill.batching.loader import Breaks
from speechmill.modeling.collation import encode_transcripts
from speechmill.modeling.frozen import split_layers
from speechmill.modeling.losses import collate_labels
from speechmill.modeling.pretrained import fetch_pretrained, read_pretrained
from speechmill.modeling.recipe import Heard, require_attention
from speechmill.modeling.weights import blend_new_tokens, load_weights, scale_to_inputs
from speechmill.modeling.whisper_order import put_in_stock_order
from speechmill.recipe import Batch, Example, ModelSettings, SpeechToText
from speechmill.text.tokenizers import load_tokenizer, spell_new_tokens

from .inference import WhisperTranscriber, forced_decoder, generate
from .model import FRAMES_PER_SECOND, ModelWithLoss, draw_window, fill_window, log_mel, set_window
from .options import Options
from .prompt import is_english_only, language_token, prompts_by_language
from .tokenizer import WhisperTokenizerWriter, new_config
from .vocabulary import load_generation
from .windows import LONGEST_SEGMENT_S, Layout, Window, choose_breaks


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
        window_s, room = self._extractor.chunk_length, self._generation.max_length
        self._layout = Layout(self._tokenizer, self._prompts, self.sample_rate, window_s, room)
        self.longest_segment_s = LONGEST_SEGMENT_S if self._options.timestamp_share else None

    def features(self, waveform: np.ndarray) -> np.ndarray:
        return log_mel(self._extractor, waveform).astype(np.float16)

    def collate(self, examples: Sequence[Example], rng: np.random.Generator) -> Batch:
        texts = encode_transcripts(self._tokenizer, examples)
        windows = [
            Window(e.audio, e.utterance.duration_s, self._prompts[e.utterance.language], text)
            for e, text in zip(examples, texts, strict=True)
        ]
        return self._collate(windows, rng)

    def collate_for_training(self, examples: Sequence[Example], rng: np.random.Generator) -> Batch:
        joined, timed = self._options.join_share, self._options.timestamp_share
        if not joined and not timed:
            return self.collate(examples, rng)
        join = rng.random() < joined
        windows = self._layout.windows(examples, rng, join=join, timestamp_share=timed)
        return self._collate(windows, rng)

    def _collate(self, windows: Sequence[Window], rng: np.random.Generator) -> Batch:
        audio, durations_s, prompts, texts = zip(*windows, strict=True)
        clips = [clip if clip.ndim == 2 else log_mel(self._extractor, clip) for clip in audio]
        end, size = self._generation.eos_token_id, None
        if self._options.window == "batch":
            size = draw_window(self._extractor, clips, self._options.full_window_share, rng)
        frames = [len(mel) for mel in clips]
        if self.settings.train.top_layers is not None:  # Stored output does not show them.
            frames = [int(seconds * FRAMES_PER_SECOND) + 1 for seconds in durations_s]
        if self.stores_frozen and audio[0].ndim == 2:
            size = len(clips[0])
        tensors = {
            "mel": fill_window(self._extractor, clips, size),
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
        encoded = self._encode(model, tensors)
        return generate(model.asr, self._tokenizer, encoded, tensors["frames"], prompts)

    def listen(self, model: Any, examples: Sequence[Example]) -> list[Heard]:
        """Joined, since the encoder takes as long for one clip as for a full window."""
        if any(example.audio.ndim == 2 for example in examples):
            return super().listen(model, examples)
        groups = self._layout.groups(self._layout.clips(examples))
        joined = [[clip.example for clip in group] for group in groups]
        passages = [Example(g[0].utterance, np.concatenate([e.audio for e in g])) for g in joined]
        tensors = self.collate(passages, np.random.default_rng(0)).to(model.asr.device)
        prompts = tensors["inputs"][:, : len(next(iter(self._prompts.values())))]
        # `generate` allows a token for two frames, so a loop ends soon after the transcripts would.
        frames = prompts.new_tensor([3 * sum(clip.size for clip in group) for group in groups])
        texts = generate(model.asr, self._tokenizer, self._encode(model, tensors), frames, prompts)
        return [([e.utterance for e in g], text) for g, text in zip(joined, texts, strict=True)]

    def segment(self, model: Any, examples: Sequence[Example]) -> list[Breaks]:
        tensors = self.collate(examples, np.random.default_rng(0)).to(model.asr.device)
        encoded, said = self._encode(model, tensors), [e.utterance for e in examples]
        decoder = forced_decoder(model.asr, self._tokenizer, encoded, tensors["frames"])
        prompts = [self._prompts[utterance.language] for utterance in said]
        found = decoder.likelihoods(prompts, [u.transcript for u in said], timed=True)
        return [(*choose_breaks(f.words, u.duration_s),) for f, u in zip(found, said, strict=True)]

    def _encode(self, model: Any, tensors: Mapping[str, torch.Tensor]) -> BaseModelOutput:
        """Always at the whole window, as the export will be used. The last frame is silence."""
        mel = tensors["mel"]
        if not self.stores_frozen:
            last = torch.arange(self._extractor.nb_max_frames).clamp(max=mel.shape[1] - 1)
            mel = mel[:, last.to(mel.device)]
        return BaseModelOutput(model.encode(mel, tensors["frames"]))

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
