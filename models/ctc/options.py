"""The `model:` key of a `ctc` entry."""

from collections.abc import Mapping
from typing import Any, Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from speechmill.base.settings import Settings, added

# transformers' name for the architecture, by which `transcribe` knows a hub model's recipe.
MODEL_TYPE = "wav2vec2"
DECODING_KEYS = ("decoder", "language_model")  # Changing these trains nothing again.


class LanguageModelOptions(Settings):
    order: int = Field(6, ge=2, le=6)  # KenLM, as flashlight-text builds it, reads no higher.
    text: str | None = None  # A file of further sentences, one to a line.
    max_sentences: PositiveInt = 200_000  # Of the training transcripts.
    max_ngrams: int = added(2_000_000, ge=1000)
    transcript_share: float = added(0.4, gt=0, lt=1)  # The least, however large `text` is.
    beams: PositiveInt = 32


class HeadOptions(Settings):
    """The network between Parakeet's encoder and the tokens."""

    reads: tuple[PositiveInt, ...] = ()  # Layers, from 1, besides the last one.
    width: int = Field(192, ge=2)
    layers: NonNegativeInt = 1  # Before the frames are multiplied, and again after.
    upsampling: PositiveInt = 3


class Options(Settings):
    units: Literal["characters", "subwords"] = "characters"
    verbatim: bool = False  # Keeps case and punctuation.
    pool_after: NonNegativeInt | None = None  # Layers of Whisper's encoder at the full frame rate.
    layers: PositiveInt | None = added(None)  # Of the encoder. Those above are cut off.
    head: HeadOptions = added(HeadOptions())
    consistency_weight: float = added(0.0, ge=0)  # Of the divergence between two masked views.
    decoder: Literal["greedy", "language_model"] = "greedy"
    language_model: LanguageModelOptions = LanguageModelOptions()


def input_files(model: Mapping[str, Any]) -> dict[str, str]:
    """The user's files that the stages read, by their key under `model:`."""
    text = model["decoder"] == "language_model" and model["language_model"]["text"]
    return {"language_model.text": text} if text else {}
