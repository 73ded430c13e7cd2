"""Decoding, with the stock processor's features and the stock model's `generate`."""

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tokenizers import Tokenizer
from transformers import CohereAsrProcessor

from speechmill.evaluation.transcriber import EncodedClips, EncodingTranscriber, Likelihood
from speechmill.modeling.generation import bias_for, decode_texts, generate_tokens
from speechmill.modeling.pretrained import read_pretrained
from speechmill.modeling.teacher_forcing import AudioAttention, ForcedDecoder
from speechmill.recipe import require_languages
from speechmill.text.terms import Terms
from speechmill.text.tokenizers import control_id

from .layouts import load_model, trained_languages
from .prompt import END, prompt_ids


def _frames_per_second(asr: Any) -> float:
    return float(100 / asr.config.encoder_config.subsampling_factor)


def generate(
    asr: Any,
    tokenizer: Tokenizer,
    encoded: Any,
    prompts: torch.Tensor,
    beams: int = 1,
    terms: Terms = (),
) -> list[str]:
    rows = generate_tokens(
        asr,
        encoded.attention_mask.sum(1) / _frames_per_second(asr),
        beams=beams,
        bias=bias_for(asr, tokenizer, terms),
        room=asr.config.max_position_embeddings - prompts.shape[1],
        encoder_outputs=copy(encoded),  # Beam search repeats its rows in place.
        decoder_input_ids=prompts,
    )
    return decode_texts(tokenizer, rows)


class CohereTranscriber(EncodingTranscriber):
    takes_terms = True

    def __init__(self, folder: Path, device: torch.device) -> None:
        self._folder = folder
        self._asr = load_model(folder).to(device).eval()
        processor = read_pretrained(CohereAsrProcessor, folder)
        self._extractor = processor.feature_extractor
        self._tokenizer = processor.tokenizer.backend_tokenizer
        self._tokenizer.encode_special_tokens = True  # A text that spells one is still text.
        self.languages = sorted(trained_languages(folder, self._tokenizer))
        self.sample_rate: int = self._extractor.sampling_rate
        # The extractor would cut a longer clip into several rows.
        self.window_s: float = (
            self._extractor.max_audio_clip_s - self._extractor.overlap_chunk_second
        )

    @torch.inference_mode()
    def encode(self, waveforms: Sequence[np.ndarray]) -> "_Clips":
        shortest = 2 * self._extractor.hop_length  # One frame has no standard deviation.
        clips = [np.pad(wave, (0, max(0, shortest - len(wave)))) for wave in waveforms]
        inputs = self._extractor(clips, sampling_rate=self.sample_rate, return_tensors="pt")
        device = self._asr.device
        encoded = self._asr.model.encoder(
            inputs["input_features"].nan_to_num().to(device),
            attention_mask=inputs["attention_mask"].to(device),
        )
        return _Clips(self, encoded)


@dataclass(frozen=True)
class _Clips(EncodedClips):
    model: CohereTranscriber
    encoded: Any

    @torch.inference_mode()
    def transcribe(self, languages: Sequence[str], beams: int = 1, terms: Terms = ()) -> list[str]:
        asr = self.model._asr
        prompts = torch.tensor(self._prompts(languages), device=asr.device)
        return generate(asr, self.model._tokenizer, self.encoded, prompts, beams, terms)

    def likelihoods(
        self, texts: Sequence[str], languages: Sequence[str], *, timed: bool = False
    ) -> list[Likelihood]:
        asr, tokenizer, mask = self.model._asr, self.model._tokenizer, self.encoded.attention_mask
        decoder = asr.model.decoder

        def run(inputs: torch.Tensor) -> torch.Tensor:
            return decoder(
                input_ids=inputs,
                encoder_hidden_states=self.encoded.last_hidden_state,
                encoder_attention_mask=mask,
                use_cache=False,
            ).last_hidden_state

        layers = dict.fromkeys(layer.encoder_attn for layer in decoder.layers)
        return ForcedDecoder(
            decoder,
            run,
            asr.proj_out,
            tokenizer,
            end=control_id(tokenizer, END),
            room=asr.config.max_position_embeddings,
            attention=AudioAttention(layers, mask.sum(1).tolist(), _frames_per_second(asr)),
        ).likelihoods(self._prompts(languages), texts, timed)

    def _prompts(self, languages: Sequence[str]) -> list[list[int]]:
        require_languages(languages, self.model.languages, self.model._folder)
        return [prompt_ids(self.model._tokenizer, language) for language in languages]
