"""A CTC head, over characters or subwords of the corpus, on a pretrained encoder."""

import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from speechmill.base.errors import UserError
from speechmill.base.progress import note
from speechmill.corpus.store import Corpus, Utterance
from speechmill.modeling.collation import encode_transcripts, pad_rows
from speechmill.modeling.losses import collate_ctc
from speechmill.modeling.pretrained import SMALL_FILES, fetch_pretrained
from speechmill.modeling.recipe import require_attention
from speechmill.recipe import Batch, Example, Measure, ModelSettings, SpeechToText, Texts
from speechmill.runtimes import ctc_decoding as decoding
from speechmill.text.tokenizers import load_tokenizer

from . import review, tuning
from .encoders import Encoder, Wav2Vec2Encoder, open_encoder
from .inference import CTCTranscriber, log_probabilities
from .language_model import write_language_model
from .model import ModelWithLoss
from .options import Options
from .vocabulary import (
    UNKNOWN_ID,
    frames_needed,
    replace_head,
    save_stock_tokenizer,
    tokens_of,
    train_vocabulary,
)

_MOST_TUNING_CLIPS = 500


def _pretrained(settings: ModelSettings) -> str:
    if not settings.pretrained:
        raise UserError("pretrained: the ctc recipe needs an encoder, such as openai/whisper-tiny.")
    return settings.pretrained


def _encoder(settings: ModelSettings) -> Encoder:
    name = _pretrained(settings)
    encoder = open_encoder(fetch_pretrained(name, SMALL_FILES, "pretrained"), f"pretrained: {name}")
    encoder.top_layers = settings.train.top_layers
    encoder.shape(Options.model_validate(settings.model))
    return encoder


class CTC(SpeechToText):
    lora_targets = r".*\.([qkvo]_proj|out_proj|(fc|linear)[12]|intermediate_dense|output_dense)"
    lora_trained = r".*(lm_head|unpool|upsampler)\..*"

    def __init__(self, settings: ModelSettings, tokenizer: Path) -> None:
        super().__init__(settings, tokenizer)
        self._folder, self._encoder = tokenizer, _encoder(settings)
        self._tokenizer = load_tokenizer(tokenizer)
        self._consistency = Options.model_validate(settings.model).consistency_weight
        self._decode = decoding.TextDecoder(tokenizer, tokens_of(self._tokenizer))
        self.sample_rate = self._encoder.extractor.sampling_rate

    @classmethod
    def write_tokenizer(cls, settings: ModelSettings, texts: Texts, out: Path) -> Measure:
        options, encoder = Options.model_validate(settings.model), _encoder(settings)
        size = settings.tokenizer.vocab_size if options.units == "subwords" else 0
        transcripts = chain.from_iterable(texts.values())
        train_vocabulary(transcripts, size, verbatim=options.verbatim).save(
            str(out / "tokenizer.json")
        )
        return Measure(max_duration_s=encoder.max_duration_s)

    @classmethod
    def write_language_model(
        cls,
        settings: ModelSettings,
        texts: Texts,
        scored: Iterable[tuple[str, Utterance]],
        out: Path,
    ) -> Iterable[tuple[str, str]]:
        options = Options.model_validate(settings.model)
        for name in decoding.DECODING_FILES:  # A warm start brings its release's.
            (out / name).unlink(missing_ok=True)
        if options.decoder != "language_model":
            decoding.write_decoding(out, [*texts], decoding.Search())
            return ()
        decoding.import_flashlight()  # Better missed now than after training.
        rows = [(name, u.sample_id, u.transcript) for name, u in scored]
        sentences, file = [text for *_, text in rows], out / decoding.ARPA
        found = write_language_model(
            options.language_model, texts, sentences, load_tokenizer(out), file
        )
        decoding.write_decoding(out, [*texts], tuning.untuned(options.language_model.beams))
        heading = "Sentences of {} left out of the language model"
        return [(heading.format(rows[number][0]), rows[number][1]) for number in found]

    @classmethod
    def review_corpus(
        cls, settings: ModelSettings, corpus: Corpus, texts: Texts, tokenizer: Path
    ) -> Iterator[tuple[str, str]]:
        options, rate = Options.model_validate(settings.model), _encoder(settings).frames_per_second
        yield from review.unlearnable(
            corpus, load_tokenizer(tokenizer), rate, verbatim=options.verbatim
        )

    def features(self, waveform: np.ndarray) -> np.ndarray:
        if isinstance(self._encoder, Wav2Vec2Encoder):
            raise UserError(
                "features.precompute: this encoder hears the waveform. Set it to false, or set "
                "train.top_layers to store the output of frozen layers."
            )
        return self._encoder.inputs(waveform).astype(np.float16)

    def collate(self, examples: Sequence[Example], rng: np.random.Generator) -> Batch:
        if self.stores_frozen and examples[0].audio.ndim == 2:
            states, lengths = pad_rows([example.audio for example in examples])
            audio, frames = {"states": states}, lengths * self._encoder.frames_per_step
        else:
            clips = (example.audio for example in examples)
            rows = (clip if clip.ndim == 2 else self._encoder.inputs(clip) for clip in clips)
            inputs, lengths = pad_rows([row.astype(np.float32, copy=False) for row in rows])
            audio, frames = {"inputs": inputs}, self._encoder.frames(lengths)
        spelt = encode_transcripts(self._tokenizer, examples)
        texts = [[number for number in ids if number != UNKNOWN_ID] for ids in spelt]
        # A transcript that is too long for its frames has no loss, so its tokens do not count.
        rooms = zip(texts, frames.tolist(), strict=True)
        tokens = sum(len(ids) for ids, room in rooms if frames_needed(ids) <= room)
        counts = {"ctc": tokens} | ({"consistency": tokens} if self._consistency else {})
        return Batch({**audio, "lengths": lengths, **collate_ctc(texts)}, counts)

    def build(self) -> ModelWithLoss:
        train, encoder = self.settings.train, _encoder(self.settings)
        require_attention(self.settings, "sdpa", "eager", hint="sdpa has FlashAttention's kernels.")
        folder = fetch_pretrained(_pretrained(self.settings))
        asr = encoder.load_for_training(folder, train.dropout)
        replace_head(asr, tokens_of(self._tokenizer), folder)
        asr.set_attn_implementation(train.attention)
        masks = train.spec_augment.model_dump()
        return ModelWithLoss(asr, encoder, masks, consistency=bool(self._consistency))

    def loss_weights(self, step: int) -> Mapping[str, float]:
        return {"consistency": self._consistency}

    def groups(self, model: Any) -> Mapping[str, Sequence[nn.Module]]:
        convolutions, transformer = self._encoder.parts(model.asr)
        return {
            "front_end": convolutions,
            "head": self._encoder.head(model.asr),
            "encoder": [*transformer.layers, model.asr],
        }

    def blocks(self, model: Any) -> Sequence[nn.Module]:
        return [*self._encoder.parts(model.asr)[1].layers]

    def frozen_layers(self, model: Any) -> Sequence[nn.Module]:
        return self._encoder.frozen(model.asr)

    def frozen_output(self, model: Any, tensors: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
        return model.lower(tensors)

    def predict(self, model: Any, tensors: Mapping[str, Tensor]) -> list[str]:
        clips = log_probabilities(*model.logits(tensors))
        # Greedy, or the language model would decide which checkpoint is best, and when to stop.
        return [self._decode(frames, decoding.Search()) for frames in clips]

    def export(self, model: Any, out: Path) -> None:
        self._encoder.save(model.asr, out)
        save_stock_tokenizer(self._tokenizer, out)
        # Not as tokenizer.json, which transformers would take for its own.
        shutil.copy(self._folder / "tokenizer.json", out / "transcript_tokenizer.json")
        for name in decoding.DECODING_FILES:
            if (self._folder / name).exists():
                shutil.copy(self._folder / name, out)

    def tune_export(self, folder: Path, dev: Callable[[], Iterator[Example]]) -> None:
        if not decoding.read_decoding(folder)[1].weight:
            return
        model = self.load(folder, torch.device("cpu"))
        fitting = (e for e in dev() if len(e.audio) <= model.window_s * model.sample_rate)
        clips = [
            (example.utterance, model.log_probabilities([example.audio])[0])
            for example in islice(fitting, _MOST_TUNING_CLIPS)
        ]
        if not clips:
            return
        scores = tuning.tune(model.decode, model.search, clips)
        best, greedy = next(iter(scores)), decoding.Search(model.search.beams)
        decoding.write_decoding(folder, model.languages or [], best)
        rates = "WER {wer:.1%}, CER {cer:.1%}"
        note(
            f"Language model weight {best.weight:g}, blank penalty {best.blank_penalty:g}: dev "
            f"{rates.format(**scores[best])}. Without it: {rates.format(**scores[greedy])}."
        )

    @classmethod
    def load(cls, folder: Path, device: torch.device) -> CTCTranscriber:
        return CTCTranscriber(folder, device)
