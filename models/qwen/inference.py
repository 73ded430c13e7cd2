"""Decoding, with the language tag written for the model."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tokenizers import Tokenizer
from torch import Tensor
from transformers import Qwen2Tokenizer, Qwen3ASRFeatureExtractor

from speechmill.base.files import read_json
from speechmill.evaluation.transcriber import EncodedClips, EncodingTranscriber, Likelihood
from speechmill.modeling.generation import bias_for, decode_texts, generate_tokens
from speechmill.modeling.teacher_forcing import AudioAttention, ForcedDecoder
from speechmill.recipe import require_languages
from speechmill.text.terms import Terms

from .layouts import load_model, read_config
from .model import (
    FRAMES_PER_SECOND,
    TOKENS_PER_SECOND,
    audio_tokens,
    embed,
    encode,
    log_mel,
    name_tokens,
    pad_clips,
    set_attention,
)
from .prompt import Prompt, Wording


def generate(
    asr: Any,
    tokenizer: Tokenizer,
    embedded: Tensor,
    given: Tensor,
    frames: Tensor,
    beams: int,
    terms: Terms = (),
) -> list[str]:
    """Goes on from the first `given` tokens of each row of `embedded`."""
    # Rows must end together, so their padding moves to the left.
    longest = int(given.max())
    source = torch.arange(-longest, 0, device=given.device) + given[:, None]
    rows = generate_tokens(
        asr,
        frames / FRAMES_PER_SECOND,
        beams=beams,
        bias=bias_for(asr, tokenizer, terms),
        room=asr.config.text_config.max_position_embeddings - longest,
        inputs_embeds=embedded.take_along_dim(source.clamp(min=0)[..., None], dim=1),
        attention_mask=(source >= 0).long(),
    )
    return decode_texts(tokenizer, rows)


class QwenTranscriber(EncodingTranscriber):
    window_s = 30.0  # The default limit of a training clip.
    takes_terms = True

    def __init__(self, folder: Path, device: torch.device) -> None:
        self._folder = folder
        config = read_config(read_json(folder / "config.json"))
        self._asr = load_model(folder, config).to(device).eval()
        self._tokenizer = Qwen2Tokenizer.from_pretrained(folder).backend_tokenizer
        self._tokenizer.encode_special_tokens = True  # In the system prompt, as in training.
        self._prompt = Prompt(self._tokenizer, Wording.load(folder))
        self._asr.generation_config = name_tokens(self._asr.config, self._prompt)
        set_attention(self._asr, "sdpa")
        self._extractor = Qwen3ASRFeatureExtractor(config.audio_config.num_mel_bins)
        self.sample_rate: int = self._extractor.sampling_rate
        self.languages = [*self._prompt.tags]

    @torch.inference_mode()
    def encode(self, waveforms: Sequence[np.ndarray]) -> "_Clips":
        padded = pad_clips([log_mel(self._extractor, waveform) for waveform in waveforms])
        mel, frames = (padded[name].to(self._asr.device) for name in ("mel", "frames"))
        durations_s = [len(waveform) / self.sample_rate for waveform in waveforms]
        return _Clips(self, *encode(self._asr, mel, frames), frames, durations_s)


@dataclass(frozen=True)
class _Clips(EncodedClips):
    model: QwenTranscriber
    states: Tensor
    audio_mask: Tensor
    frames: Tensor
    durations_s: list[float]  # A very short clip has more frames than that.

    @torch.inference_mode()
    def transcribe(self, languages: Sequence[str], beams: int = 1, terms: Terms = ()) -> list[str]:
        rows = [self.frames.new_tensor(prompt) for prompt in self._prompts(languages)]
        embedded = self._embed(torch.nn.utils.rnn.pad_sequence(rows, batch_first=True))
        given, model = self.frames.new_tensor([len(row) for row in rows]), self.model
        return generate(model._asr, model._tokenizer, embedded, given, self.frames, beams, terms)

    def likelihoods(
        self, texts: Sequence[str], languages: Sequence[str], *, timed: bool = False
    ) -> list[Likelihood]:
        return self._forced().likelihoods(self._prompts(languages), texts, timed)

    def language_probabilities(self) -> list[dict[str, float]] | None:
        """The model is trained to write the tag, which names the language unless it is "None"."""
        tags = self.model._prompt.tags
        if len({tuple(tag) for tag in tags.values()}) < max(len(tags), 2):
            return None
        forced, prompts = self._forced(), self._before_tags()
        totals = [forced.continuation(prompts, tag) for tag in tags.values()]
        rows = torch.tensor(np.stack(totals, axis=1)).softmax(1).tolist()
        return [dict(zip(tags, row, strict=True)) for row in rows]

    def _before_tags(self) -> list[list[int]]:
        return [self.model._prompt.around(size) for size in audio_tokens(self.frames).tolist()]

    def _prompts(self, languages: Sequence[str]) -> list[list[int]]:
        require_languages(languages, self.model.languages, self.model._folder)
        tags = (self.model._prompt.tags[language] for language in languages)
        return [prompt + tag for prompt, tag in zip(self._before_tags(), tags, strict=True)]

    def _embed(self, inputs: Tensor) -> Tensor:
        start = len(self.model._prompt.before)
        return embed(self.model._asr, inputs, start, self.states, self.audio_mask)

    def _forced(self) -> ForcedDecoder:
        asr, prompt = self.model._asr, self.model._prompt
        decoder = asr.model.language_model

        def run(inputs: Tensor) -> Tensor:
            return decoder(inputs_embeds=self._embed(inputs), use_cache=False).last_hidden_state

        layers = dict.fromkeys(layer.self_attn for layer in decoder.layers)
        frames = [int(seconds * TOKENS_PER_SECOND) for seconds in self.durations_s]
        return ForcedDecoder(
            decoder,
            run,
            asr.lm_head,
            self.model._tokenizer,
            end=prompt.end,
            room=asr.config.text_config.max_position_embeddings,
            attention=AudioAttention(layers, frames, TOKENS_PER_SECOND, len(prompt.before)),
        )
