"""Runs any other speech recognition model that transformers has classes for. It gives only text.

Each clip goes through the model alone, since some models' output changes with their padding.
"""

import inspect
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from transformers.models.auto import modeling_auto as auto
from transformers.utils import logging

from speechmill.base.errors import UserError
from speechmill.base.files import read_json
from speechmill.modeling.language_detection import UNDETERMINED
from speechmill.modeling.model_types import model_type
from speechmill.modeling.pretrained import read_pretrained
from speechmill.modeling.weights import load_weights
from speechmill.runtimes.memory import explaining_memory

_CTC, _TRANSDUCERS = auto.MODEL_FOR_CTC_MAPPING_NAMES, auto.MODEL_FOR_RNNT_MAPPING_NAMES
_CLASSES = {
    # Language models that hear, whose processors can ask them for a transcript.
    **{
        kind: name
        for kind, name in auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES.items()
        if kind in ("audioflamingo3", "glmasr", "moss_transcribe_diarize")
    },
    **auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES,
    **auto.MODEL_FOR_TDT_MAPPING_NAMES,
    **_TRANSDUCERS,
    **_CTC,
}
_WRITE_NO_WORDS = ("dia", "pop2piano", "vibevoice")
_FOR_TRAINING = "masked_spec_embed"  # Many of wav2vec2's kin were saved without it.
_SHORTEST_S, _TOKENS_PER_SECOND, _SPARE_TOKENS = 0.25, 30, 8
_REQUEST = "<|audio|>can you transcribe the speech into a written format?"  # Granite Speech's.


def require_stock(folder: Path) -> str:
    """Its model type."""
    if (kind := model_type(folder) or "") in _CLASSES and kind not in _WRITE_NO_WORDS:
        return kind
    if "auto_map" in read_json(folder / "config.json"):
        raise UserError(f"{folder} needs code of its own, which Speechmill never runs.")
    raise UserError(
        f'{folder} is a "{kind}" model, with which neither a recipe nor transformers transcribes.'
    )


class StockTranscriber:
    window_s = 30.0

    def __init__(self, folder: Path, device: torch.device) -> None:
        self._folder, self._kind = folder, require_stock(folder)
        cls = getattr(transformers, _CLASSES[self._kind])
        unused = (f"{cls.base_model_prefix}.{_FOR_TRAINING}", f"encoder.{_FOR_TRAINING}")
        with _quietly():
            self._model = load_weights(cls, folder, unused, use_safetensors=None).to(device).eval()
            self._processor = read_pretrained(transformers.AutoProcessor, folder)
        if not hasattr(self._processor, "tokenizer"):
            raise UserError(f"{folder} lacks its tokenizer's files, or has no head to write with.")
        extractor = getattr(self._processor, "feature_extractor", None)
        self.sample_rate: int = getattr(extractor, "sampling_rate", 16_000)
        self._request = getattr(self._processor, "apply_transcription_request", None)
        self._takes = inspect.signature(self._request or self._processor.__call__).parameters

    def transcribe(
        self, waveforms: Sequence[np.ndarray], languages: Sequence[str], beams: int = 1
    ) -> list[str]:
        try:
            with explaining_memory(self._folder), torch.inference_mode(), _quietly():
                pairs = zip(waveforms, languages, strict=True)
                return [" ".join(self._text(*pair, beams).split()) for pair in pairs]
        except UserError:
            raise
        except Exception as error:  # Such as a processor's refusal of the language.
            raise UserError(f"{self._folder} cannot be run: {error!r}.") from None

    def _text(self, waveform: np.ndarray, language: str, beams: int) -> str:
        model, shortest = self._model, int(_SHORTEST_S * self.sample_rate)
        waveform = np.pad(waveform.astype(np.float32), (0, max(shortest - len(waveform), 0)))
        inputs = self._inputs(waveform, language).to(model.device)
        if self._kind in _CTC:  # Control tokens must stay until repeats are merged.
            return self._processor.tokenizer.decode(model(**inputs).logits[0].argmax(-1))
        written = model.generate(**inputs, **self._search(len(waveform), language, beams))
        ids = getattr(written, "sequences", written)
        if "input_ids" in inputs and not model.config.is_encoder_decoder:
            ids = ids[:, inputs["input_ids"].shape[1] :]
        plain = {"strip_prefix": True, "return_format": "transcription_only"}
        takes = inspect.signature(self._processor.decode).parameters
        options = {key: value for key, value in plain.items() if key in takes}
        text = self._processor.decode(ids, skip_special_tokens=True, **options)
        return text if isinstance(text, str) else " ".join(text)

    def _inputs(self, waveform: np.ndarray, language: str) -> Any:
        options: dict[str, Any] = {"return_tensors": "pt"}
        for key in self._takes.keys() & {"language", "source_language"}:
            if language != UNDETERMINED:
                options[key] = language
            elif self._takes[key].default not in (None, "auto"):
                raise UserError(f"{self._folder} cannot tell the language. Give one.")
        if "model_id" in self._takes:  # Voxtral's.
            about = {"model_id": self._folder.name, "sampling_rate": self.sample_rate}
            return self._processor.apply_transcription_request(
                [waveform], format=["wav"], **about, **options
            )
        if self._request:
            return self._request(waveform, **options)
        if self._kind.startswith("granite_speech") and self._kind not in _CTC:
            chat, tokenizer = [{"role": "user", "content": _REQUEST}], self._processor.tokenizer
            prompt = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
            return self._processor(prompt, torch.from_numpy(waveform)[None], **options)
        return self._processor(audio=waveform, sampling_rate=self.sample_rate, **options)

    def _search(self, samples: int, language: str, beams: int) -> dict[str, Any]:
        if self._kind in (*_TRANSDUCERS, "kyutai_speech_to_text", "voxtral_realtime"):
            return {}  # They end with the audio, and have only greedy search.
        most = int(samples / self.sample_rate * _TOKENS_PER_SECOND) + _SPARE_TOKENS
        options: dict[str, Any] = {"num_beams": beams, "do_sample": False, "max_new_tokens": most}
        if self._kind.startswith("seamless_m4t"):  # It would otherwise translate.
            import langcodes

            if language == UNDETERMINED:
                raise UserError(f"{self._folder} cannot tell the language. Give one.")
            three = {"zh": "cmn", "ar": "arb", "fa": "pes", "ne": "npi", "or": "ory"}
            options["tgt_lang"] = three.get(language) or langcodes.get(language).to_alpha3()
        return options


@contextmanager
def _quietly() -> Iterator[None]:
    """transformers' advice is for whoever writes the call."""
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.set_verbosity(verbosity)
