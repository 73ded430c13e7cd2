"""The `model:` key of an `omnivoice` entry."""

from typing import Annotated

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from speechmill.base.settings import Settings, added
from speechmill.modeling.pretrained import SMALL_FILES

SPEAKS = PACKS = True
EXTRA = MODEL_TYPE = "omnivoice"
DOWNLOADS = dict.fromkeys(("backbone", "codec"), (*SMALL_FILES, "*.safetensors"))

Share = Annotated[float, Field(ge=0, le=1)]


class FittedCodec(Settings):
    sample_rate: int = Field(16_000, ge=8_000)
    frame_rate: int = Field(50, ge=25, le=200)
    mel_bins: int = Field(48, ge=8, le=128)
    codes: int = Field(64, ge=2, le=4096)  # In each codebook.


class Options(Settings):
    backbone: str | None = None  # A Qwen3 model to start from; else one of the shape below.
    codec: str | None = None  # A Higgs tokenizer; else that of `pretrained`, or a fitted one.
    fitted_codec: FittedCodec = FittedCodec()
    codebook_weights: tuple[PositiveFloat, ...] = Field((8, 8, 6, 6, 4, 4, 2, 2), min_length=1)
    max_seconds: PositiveFloat = 30.0

    condition_dropout: Share = 0.1
    language_shown: Share = 0.8
    prompt_ratio: tuple[Share, Share] = (0.0, 0.3)
    unprompted: Share = 0.5  # As upstream: the share of utterances with no prompt at all.
    # A prompt is this many frames of another clip of the speaker's, with no text. With 0 it is
    # upstream's, which prompt_ratio and unprompted describe.
    voice_frames: int = added(0, ge=0, le=500)
    # The text's tokens take the positions of the frames at which they are said, at an even pace.
    spread_text: bool = added(False)
    mask_ratio: tuple[Share, Share] = (0.0, 1.0)

    # By default, Qwen3-0.6B's.
    layers: PositiveInt = 28
    width: PositiveInt = 1024
    heads: PositiveInt = 16
    key_value_heads: PositiveInt = 8
    head_width: int = Field(128, ge=2, multiple_of=2)
    feed_forward: PositiveInt = 3072

    @model_validator(mode="after")
    def _consistent(self) -> "Options":
        if self.heads % self.key_value_heads:
            raise ValueError("heads must be a multiple of key_value_heads.")
        for key in ("prompt_ratio", "mask_ratio"):
            if getattr(self, key)[0] > getattr(self, key)[1]:
                raise ValueError(f"{key} is [lowest, highest].")
        return self
