"""The `model:` key of a `diffusion` entry."""

from pydantic import Field, PositiveFloat, PositiveInt

from speechmill.base.settings import added
from speechmill.modeling.pretrained import SMALL_FILES
from speechmill.params.shapes import MultiHead

SPEAKS = True
MODEL_TYPE = "speechmill_diffusion"
DOWNLOADS = {
    "text_encoder": (*SMALL_FILES, "*.safetensors"),
    "vocoder": ("config.yaml", "pytorch_model.bin"),
}


class Options(MultiHead):
    aligned: bool = added(False)  # The presets set it. See unaligned.py for the model without.
    text_encoder: str | None = None  # Else a built-in one alone, of `text_layers`.
    vocoder: str | None = None  # Else one without weights, on the spectrogram below.
    max_text_tokens: int = Field(512, ge=2)
    max_seconds: PositiveFloat = 30.0

    duration_weight: float = Field(0.1, ge=0)
    text_dropout: float = Field(0.1, ge=0, lt=1)
    silence: float = Field(0.01, ge=0, lt=1)

    layers: PositiveInt = 22
    text_layers: PositiveInt = 6
    width: PositiveInt = 1024
    heads: PositiveInt = 16
    feed_forward: PositiveInt = 4096

    sample_rate: int = Field(16_000, ge=8_000)
    frame_rate: int = Field(100, ge=25, le=200)
    mel_bins: int = Field(80, ge=8, le=128)

    # From here on, for the aligned model alone.
    phonemes: bool = added(True)  # For English. Else it is read by its characters.
    pronunciations: dict[str, str] = added({})
    frame_layers: PositiveInt = added(4)
    attention: bool = added(True)  # Else every layer is only convolutional.
    flow_share: float = added(1.0, gt=0, le=1)  # Of each clip, for the flow's loss.
    max_speakers: PositiveInt = added(256)
