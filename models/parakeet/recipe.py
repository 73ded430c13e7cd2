"""Parakeet: NeMo's FastConformer with a token-and-duration transducer (TDT) and a CTC head."""

import os
from collections.abc import Mapping, Sequence
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import save_file
from sentencepiece import SentencePieceProcessor
from torch import Tensor, nn

from speechmill.base.errors import UserError
from speechmill.base.files import read_json, write_json
from speechmill.base.memory import require_memory
from speechmill.base.paths import ROOT
from speechmill.base.progress import note
from speechmill.modeling.collation import pad_rows
from speechmill.modeling.frozen import split_layers
from speechmill.modeling.pretrained import fetch_pretrained
from speechmill.modeling.recipe import require_attention
from speechmill.modeling.stock.parakeet_folder import is_parakeet
from speechmill.modeling.weights import weights_bytes
from speechmill.recipe import Batch, Example, Measure, ModelSettings, SpeechToText, Texts

from . import archive, layouts, upstream, vocabulary
from .architecture import (
    head_of,
    log_mel,
    nemo_config,
    new_architecture,
    pretrained_encoder,
    pretrained_heads,
)
from .inference import ParakeetTranscriber, decode
from .loading import load_pretrained
from .model import ModelWithLoss, initialise, last_norm
from .options import Options

_DESCRIPTION, _PIECES, _FORMAT_VERSION = "parakeet.json", "tokenizer.model", 1
_FEWEST_FRAMES = 16  # BatchNorm needs two values, after subsampling by 8.
_note_once = cache(note)  # The export builds the model again.


class Parakeet(SpeechToText):
    lora_targets = r"asr\.encoder\.layers\..*\.(linear_([qkv]|out)|linear[12])"
    lora_trained = r"(asr\.(decoder|joint|ctc_decoder)|languages)\..*"

    def __init__(self, settings: ModelSettings, tokenizer: Path) -> None:
        super().__init__(settings, tokenizer)
        self._options, self._folder = Options.model_validate(settings.model), tokenizer
        described = read_json(tokenizer / _DESCRIPTION, format_version=_FORMAT_VERSION)
        self._languages: list[str] = described["languages"]
        self._architecture = described["architecture"]
        self._pieces = SentencePieceProcessor(model_file=str(tokenizer / _PIECES))
        self._mel = log_mel(self._architecture)
        self._head = head_of(self._architecture)

    @classmethod
    def write_tokenizer(cls, settings: ModelSettings, texts: Texts, out: Path) -> Measure:
        options = Options.model_validate(settings.model)
        sentences = list(chain.from_iterable(texts.values()))
        if not sentences:
            raise UserError("There are no utterances to train on. Check the splits.")
        architecture, pieces, file = new_architecture(options), None, _pretrained_file(settings)
        if file and (saved := (layouts if file.is_dir() else archive).read_config(file)):
            architecture |= pretrained_encoder(saved, file)
            if options.reuse_heads:
                architecture |= pretrained_heads(saved, file)
        if options.reuse_heads:
            old = _pretrained_pieces(file, options)
            pieces = vocabulary.extend(old, sentences, settings.tokenizer.new_tokens)
        pieces = pieces or vocabulary.train(sentences, settings.tokenizer.vocab_size)
        (out / _PIECES).write_bytes(pieces)
        vocabulary.as_tokenizer(pieces).save(str(out / "tokenizer.json"))
        described = {"languages": list(texts), "architecture": architecture}
        write_json(out / _DESCRIPTION, {"format_version": _FORMAT_VERSION, **described})
        return Measure()

    def features(self, waveform: np.ndarray) -> np.ndarray:
        mel, frames = self._mel(torch.tensor(waveform)[None], torch.tensor([len(waveform)]))
        return mel[0, : frames[0]].half().numpy()

    def collate(self, examples: Sequence[Example], rng: np.random.Generator) -> Batch:
        clips, least = [example.audio for example in examples], _FEWEST_FRAMES * self._mel.hop
        if self.stores_frozen and clips[0].ndim == 2:
            least = 2
        elif any(clip.ndim == 2 for clip in clips):
            clips = [clip if clip.ndim == 2 else self.features(clip) for clip in clips]
            least = _FEWEST_FRAMES
        audio, lengths = pad_rows(clips, least)
        texts = [self._pieces.encode(example.utterance.transcript) for example in examples]
        text, text_lengths = pad_rows([np.array(ids, np.int64) for ids in texts], 1)
        languages = [self._languages.index(example.utterance.language) for example in examples]
        tensors = {
            "audio": audio,
            "lengths": lengths,
            "languages": torch.tensor(languages),
            "text": text,
            "text_lengths": text_lengths,
        }
        return Batch(tensors, dict.fromkeys(self.loss_weights(0), sum(map(len, texts))))

    def build(self) -> ModelWithLoss:
        require_attention(self.settings, "sdpa", "eager", hint="Others lack relative positions.")
        options, train = self._options, self.settings.train
        config = nemo_config(self._architecture, options, train)
        if file := _pretrained_file(self.settings):
            size = weights_bytes(file) if file.is_dir() else file.stat().st_size
            # A Lightning checkpoint is mostly the optimiser's state, which is not read.
            require_memory(size * (0.6 if file.suffix == ".ckpt" else 2), f"Loading {file}")
        if torch.get_default_device().type == "meta":  # As in a rehearsal.
            asr = upstream.new_networks(config, self._pieces.get_piece_size())
        else:
            asr = upstream.new_model(config, self._folder)
        mel = log_mel(self._architecture)
        model = ModelWithLoss(asr, mel, len(self._languages), options, train)
        if file:
            report = load_pretrained(model, file, self._languages, options)
            if os.environ.get("RANK", "0") == "0":
                source = self.settings.pretrained if file.is_dir() else file.name
                _note_once(f"Loaded from {source}: {report}")
        else:
            initialise(asr.encoder)
        return model

    def loss_weights(self, step: int) -> Mapping[str, float]:
        if self._head == "ctc" or not self._options.ctc_weight:
            return {self._head: 1.0}
        warmup = self._options.ctc_warmup_steps
        ctc = self._options.ctc_weight * (min(step / warmup, 1) if warmup else 1)
        return {self._head: 1 - ctc, "ctc": ctc}

    def groups(self, model: Any) -> Mapping[str, Sequence[nn.Module]]:
        asr = model.asr
        return {
            "encoder": [asr.encoder.pre_encode, *asr.encoder.layers],
            "heads": [model],  # With the language vectors: all that the encoder left.
        }

    def blocks(self, model: Any) -> Sequence[nn.Module]:
        return [*model.asr.encoder.layers]

    def frozen_layers(self, model: Any) -> Sequence[nn.Module]:
        encoder = model.asr.encoder
        frozen, _ = split_layers(encoder.layers, model.top_layers)
        return [encoder.pre_encode, encoder.pos_enc, *frozen]

    def frozen_output(self, model: Any, tensors: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
        return model.frozen_output(tensors["audio"], tensors["lengths"])

    def predict(self, model: Any, tensors: Mapping[str, Tensor]) -> list[str]:
        encoded, frames = model.encode(tensors["audio"], tensors["lengths"], tensors["languages"])
        if model.is_transducer:
            return decode(upstream.new_decoder(model.asr, 1, cuda_graphs=False), encoded, frames)
        best = model.asr.decoder(encoder_output=encoded).argmax(-1)
        paths = (row[:size].unique_consecutive() for row, size in zip(best, frames, strict=True))
        return [self._pieces.decode(path[path != model.blank].tolist()) for path in paths]

    def export(self, model: Any, out: Path) -> None:
        """Neither library has a language vector, so each language gets a last bias of its own."""
        config, pieces = upstream.config_of(model.asr), (self._folder / _PIECES).read_bytes()
        weights = model.asr.state_dict()

        def write(name: str, languages: list[str], changed: Mapping[str, Tensor]) -> None:
            about = {"speechmill": {"format_version": _FORMAT_VERSION, "languages": languages}}
            archive.write(out / f"{name}.nemo", config | about, {**weights, **changed}, pieces)

        biases: dict[str, Tensor] = {}
        if model.languages is None:
            write("model", self._languages, {})
        else:
            folded = (last_norm(model.asr).bias + model.languages.weight).detach()
            biases = {code: row.clone() for code, row in zip(self._languages, folded, strict=True)}
            about = {"format_version": str(_FORMAT_VERSION)}
            save_file(biases, out / archive.LANGUAGE_BIASES, about)
        key = f"encoder.layers.{len(model.asr.encoder.layers) - 1}.norm_out.bias"
        for language, bias in biases.items():
            write(language, [language], {key: bias})
        if setting := layouts.obstacle(self._architecture):
            note(f"The export is for NeMo alone: transformers cannot run this model's {setting}.")
        else:
            layouts.write(out, self._architecture, weights, pieces, biases)

    @classmethod
    def load(cls, folder: Path, device: torch.device) -> ParakeetTranscriber:
        return ParakeetTranscriber(folder, device)


def _pretrained_file(settings: ModelSettings) -> Path | None:
    """NeMo's file, which may have more heads, or else a folder in transformers' layout."""
    if not settings.pretrained:
        return None
    place = fetch_pretrained(settings.pretrained)
    is_stock = is_parakeet(place) and not any(place.glob("*.nemo"))
    return place if is_stock else archive.find_model(place)


def _pretrained_pieces(file: Path | None, options: Options) -> bytes:
    if file and file.is_dir():
        return layouts.read_pieces(file)
    if file and file.suffix == ".nemo":
        return archive.read_pieces(file, archive.read_config(file))
    if not file or not options.pretrained_tokenizer:
        raise UserError(
            "model.reuse_heads: `pretrained` must name a .nemo or a hub model, for its tokenizer. "
            "With a .ckpt or a .pt, name its tokenizer.model in model.pretrained_tokenizer."
        )
    pieces = (ROOT / options.pretrained_tokenizer).read_bytes()
    try:
        SentencePieceProcessor().LoadFromSerializedProto(pieces)
    except RuntimeError:
        raise UserError(
            f"model.pretrained_tokenizer: {options.pretrained_tokenizer} is not a SentencePiece "
            "model. Name the tokenizer.model that the checkpoint was trained with."
        ) from None
    return pieces
