"""Qwen3-ASR: an audio encoder whose output stands in a Qwen3 language model's prompt."""

from collections.abc import Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tokenizers import AddedToken
from torch import nn
from transformers import (
    Qwen2Tokenizer,
    Qwen3ASRFeatureExtractor,
    Qwen3ASRForConditionalGeneration,
    Qwen3ASRProcessor,
)
from transformers.utils import is_flash_attn_2_available

from speechmill.base.errors import UserError
from speechmill.base.files import read_json
from speechmill.modeling.collation import encode_transcripts
from speechmill.modeling.frozen import split_layers
from speechmill.modeling.losses import collate_ctc, collate_labels
from speechmill.modeling.pretrained import fetch_pretrained, read_pretrained
from speechmill.modeling.recipe import require_attention
from speechmill.modeling.weights import blend_new_tokens, describe_pretrained, scale_to_inputs
from speechmill.recipe import Batch, Example, Measure, ModelSettings, SpeechToText, Texts
from speechmill.text.byte_bpe import train_byte_bpe
from speechmill.text.tokenizers import extend_bpe, load_tokenizer, spell_new_tokens

from .inference import QwenTranscriber, generate
from .layouts import load_model, read_config
from .model import (
    TOKENS_PER_SECOND,
    ModelWithLoss,
    audio_tokens,
    embed,
    frames_of,
    log_mel,
    name_tokens,
    new_config,
    pad_clips,
    set_attention,
)
from .options import MODEL_TYPE, Options
from .prompt import AUDIO_TOKENS, CHAT_TEMPLATE, END, START, TEXT, Prompt, Wording

_FLASH = "flash_attention_2"


def _train_tokenizer(sentences: Sequence[str], wording: Wording, size: int) -> Any:
    # Every sequence has the prefix's words, so they deserve tokens too.
    words = ["system", wording.system_prompt, "user", "assistant", *wording.tags.values()]
    often = ["\n".join(words)] * min(max(len(sentences), 2), 100_000)
    texts = (text.replace(TEXT, "\n") for text in chain(sentences, often))
    pieces = train_byte_bpe(Qwen2Tokenizer().backend_tokenizer, texts, size)
    tokenizer = Qwen2Tokenizer(
        **pieces, eos_token=END, extra_special_tokens=[START], **AUDIO_TOKENS
    )
    # As released it is not special, so that decoding keeps it, and a transcript can carry it.
    tokenizer.add_tokens([AddedToken(TEXT, special=False, normalized=False)])
    return tokenizer


class Qwen(SpeechToText):
    lora_targets = r".*\.(([qkvo]|out|gate|up|down)_proj|fc[12]|linear_[12])"
    lora_trained = r".*(embed_tokens|lm_head|ctc)\..*"  # New tokens have everything to learn.

    def __init__(self, settings: ModelSettings, tokenizer: Path) -> None:
        super().__init__(settings, tokenizer)
        self._options = Options.model_validate(settings.model)
        self._folder = tokenizer
        self._tokenizer = load_tokenizer(tokenizer)
        self._extractor = Qwen3ASRFeatureExtractor.from_pretrained(tokenizer)
        self._wording = Wording.load(tokenizer)
        self._prompt = Prompt(self._tokenizer, self._wording)

    @classmethod
    def write_tokenizer(cls, settings: ModelSettings, texts: Texts, out: Path) -> Measure:
        options = Options.model_validate(settings.model)
        sentences = [*chain.from_iterable(texts.values())]
        if settings.pretrained:
            folder, described = describe_pretrained(settings.pretrained, MODEL_TYPE)
            config, wording = read_config(described), Wording.choose(options, texts, folder)
            tokenizer = Qwen2Tokenizer.from_pretrained(folder)
            Prompt(tokenizer.backend_tokenizer, wording)  # Fails if a control token is missing.
            tokenizer.save_pretrained(out)
            if new_tokens := settings.tokenizer.new_tokens:
                extended = extend_bpe(tokenizer.backend_tokenizer, sentences, new_tokens)
                extended.save(str(out / "tokenizer.json"))
            tokenizer = Qwen2Tokenizer.from_pretrained(out, **AUDIO_TOKENS)
        else:
            wording = Wording.choose(options, texts, None)
            tokenizer = _train_tokenizer(sentences, wording, settings.tokenizer.vocab_size)
            config = new_config(options, len(tokenizer))
        extractor = Qwen3ASRFeatureExtractor(config.audio_config.num_mel_bins)
        Qwen3ASRProcessor(extractor, tokenizer, CHAT_TEMPLATE).save_pretrained(out)
        wording.save(out)
        prompt = Prompt(load_tokenizer(out), wording)
        return Measure(
            extra_tokens=len(prompt.around(0)) + max(len(prompt.tags[code]) for code in texts),
            tokens_per_second=TOKENS_PER_SECOND,
            max_sequence=config.text_config.max_position_embeddings,
        )

    def features(self, waveform: np.ndarray) -> np.ndarray:
        return log_mel(self._extractor, waveform).astype(np.float16)

    def collate(self, examples: Sequence[Example], rng: np.random.Generator) -> Batch:
        prompt = self._prompt
        clips = [
            e.audio if e.audio.ndim == 2 else log_mel(self._extractor, e.audio) for e in examples
        ]
        heard = pad_clips(clips)
        if self.stores_frozen and examples[0].audio.ndim == 2:
            heard["frames"] = frames_of(heard["frames"])
        prefixes = [prompt.around(tokens) for tokens in audio_tokens(heard["frames"]).tolist()]
        tags = [prompt.tags[example.utterance.language] for example in examples]
        texts = encode_transcripts(self._tokenizer, examples)
        targets = [tag + text for tag, text in zip(tags, texts, strict=True)]
        tensors = {
            **heard,
            **collate_labels(prefixes, targets, end=prompt.end, pad=prompt.pad),
            **collate_ctc(texts),
            "given": torch.tensor([len(a) + len(b) for a, b in zip(prefixes, tags, strict=True)]),
        }
        counts = {"text": len(tensors["labels"])}
        if self._options.ctc_weight:
            counts["ctc"] = len(tensors["text"])
        return Batch(tensors, counts)

    def build(self) -> ModelWithLoss:
        train, attention = self.settings.train, self._attention()
        folder = self.settings.pretrained and fetch_pretrained(self.settings.pretrained)
        config = (
            read_config(read_json(folder / "config.json"))
            if folder
            else new_config(self._options, self._tokenizer.get_vocab_size())
        )
        generation = name_tokens(config, self._prompt)
        if train.dropout is not None:
            config.text_config.attention_dropout = train.dropout
        if folder:
            asr = load_model(folder, config)
            old = Qwen2Tokenizer.from_pretrained(folder).backend_tokenizer
            blend_new_tokens(asr, spell_new_tokens(old, self._tokenizer))
        else:
            asr = Qwen3ASRForConditionalGeneration(config)
            scale_to_inputs(asr)
        for layer in asr.model.audio_tower.layers:  # They ignore the configuration's rates.
            layer.self_attn.attention_dropout = train.dropout or 0.0
        set_attention(asr, attention)
        asr.generation_config = generation
        return ModelWithLoss(asr, self._prompt, self._options, self.settings)

    def _attention(self) -> str:
        require_attention(self.settings, "auto", "sdpa", "eager", _FLASH)
        train = self.settings.train
        flash = train.precision != "fp32" and train.device != "cpu" and is_flash_attn_2_available()
        if train.attention == "auto":
            return _FLASH if flash else "sdpa"
        if train.attention == _FLASH and not flash:
            raise UserError(
                f"train.attention: {_FLASH} needs a GPU, train.precision bf16 or fp16, and "
                "`pip install flash-attn`. With auto, SDPA stands in where it is missing."
            )
        return train.attention

    def loss_weights(self, step: int) -> Mapping[str, float]:
        return {"ctc": self._options.ctc_weight}

    def groups(self, model: Any) -> Mapping[str, Sequence[nn.Module]]:
        tower, decoder = model.asr.model.audio_tower, model.asr.model.language_model
        return {
            "front_end": [tower.conv2d1, tower.conv2d2, tower.conv2d3, tower.conv_out],
            "encoder": [*tower.layers, tower],
            "projector": [model.asr.model.multi_modal_projector],
            "vocabulary": [decoder.embed_tokens, model.asr.lm_head],
            "decoder": [*decoder.layers, decoder],
        }

    def blocks(self, model: Any) -> Sequence[nn.Module]:
        return [*model.asr.model.audio_tower.layers, *model.asr.model.language_model.layers]

    def frozen_layers(self, model: Any) -> Sequence[nn.Module]:
        frozen, _ = split_layers(model.asr.model.audio_tower.layers, model.top_layers)
        return [*self.groups(model)["front_end"], *frozen]

    def frozen_output(
        self, model: Any, tensors: Mapping[str, torch.Tensor]
    ) -> tuple[torch.Tensor, torch.Tensor]:
        frames = tensors["frames"]
        return model.frozen_output(tensors["mel"], frames), audio_tokens(frames)

    def predict(self, model: Any, tensors: Mapping[str, torch.Tensor]) -> list[str]:
        asr, frames = model.asr, tensors["frames"]
        embedded = embed(asr, tensors["inputs"], model.start, *model.encode(tensors["mel"], frames))
        return generate(asr, self._tokenizer, embedded, tensors["given"], frames, beams=1)

    def export(self, model: Any, out: Path) -> None:
        # Or weights from the original layout would get back the names that transformers ignores.
        model.asr.save_pretrained(out, save_original_format=False)
        read_pretrained(Qwen3ASRProcessor, self._folder).save_pretrained(out)
        self._wording.save(out)

    @classmethod
    def load(cls, folder: Path, device: torch.device) -> QwenTranscriber:
        return QwenTranscriber(folder, device)
