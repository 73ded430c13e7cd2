"""transformers' Qwen3-ASR, run on whole padded batches and without waiting for the device.

The stock encoder packs the clips, reads their lengths back, and attends to one window at a time.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import AttentionInterface, GenerationConfig, Qwen3ASRConfig

from speechmill.audio.features import length_mask, spec_augment
from speechmill.modeling.collation import pad_rows
from speechmill.modeling.frozen import split_layers
from speechmill.modeling.losses import causal_mask, cross_entropy, ctc_loss
from speechmill.params.entry import ModelSettings

from .options import Options
from .prompt import Prompt

# The convolutions turn each second on its own into 13 tokens, of 8 frames at most.
FRAMES_PER_SECOND, TOKENS_PER_SECOND, _STRIDE = 100, 13, 8
# transformers has one table of these names, and a project may hold its own copy of this file.
_WINDOWED = f"{__package__}_windowed"


def audio_tokens(frames: Any) -> Any:
    """For a number or a tensor."""
    rest = frames % FRAMES_PER_SECOND
    return frames // FRAMES_PER_SECOND * TOKENS_PER_SECOND + (rest + _STRIDE - 1) // _STRIDE


def frames_of(tokens: Tensor) -> Tensor:
    """A number of frames that gives as many tokens."""
    return tokens // TOKENS_PER_SECOND * FRAMES_PER_SECOND + tokens % TOKENS_PER_SECOND * _STRIDE


def new_config(options: Options, vocab_size: int) -> Any:
    encoder, decoder = options.encoder, options.decoder
    audio = {
        "num_mel_bins": options.mel_bins,
        "downsample_hidden_size": options.subsampling_channels,
        "encoder_layers": encoder.layers,
        "d_model": encoder.width,
        "encoder_attention_heads": encoder.heads,
        "encoder_ffn_dim": encoder.feed_forward,
        "output_dim": decoder.width,
    }
    text = {
        "vocab_size": vocab_size,
        "num_hidden_layers": decoder.layers,
        "hidden_size": decoder.width,
        "num_attention_heads": decoder.heads,
        "num_key_value_heads": decoder.heads // 2,
        "head_dim": decoder.width // decoder.heads,
        "intermediate_size": decoder.feed_forward,
    }
    return Qwen3ASRConfig(audio_config=audio, text_config=text)


def name_tokens(config: Any, prompt: Prompt) -> GenerationConfig:
    """Tells `config` the tokenizer's ids."""
    tokens: dict[str, Any] = {"pad_token_id": prompt.pad, "eos_token_id": [prompt.pad, prompt.end]}
    config.update(tokens | {"audio_token_id": prompt.audio})
    return GenerationConfig(**tokens)


@torch.autocast("cpu", enabled=False)
def log_mel(extractor: Any, waveform: np.ndarray) -> np.ndarray:
    """[frames, mels]. One clip at a time: in a batch, the longest changes the others' ends."""
    made = extractor([waveform], sampling_rate=extractor.sampling_rate, padding=True, n_window=0)
    return np.asarray(made["input_features"][0].T.numpy())


def pad_clips(clips: Sequence[np.ndarray]) -> dict[str, Tensor]:
    """`mel` [batch, frames, mels] and `frames` [batch]."""
    mel, frames = pad_rows([np.asarray(clip, np.float32) for clip in clips])
    return {"mel": mel, "frames": frames}


def _attend_in_windows(
    module: Any, query: Tensor, key: Tensor, value: Tensor, *, audio_mask: Tensor, **given: Any
) -> tuple[Tensor, None]:
    """Query, key, value: [1, heads, batch x tokens, width]. `audio_mask`: [batch, tokens]."""
    batch, tokens = audio_mask.shape
    span = min(module.config.n_window_infer // FRAMES_PER_SECOND * TOKENS_PER_SECOND, tokens)
    spare, (_, heads, _, width) = -tokens % span, query.shape

    def in_windows(states: Tensor) -> Tensor:
        rows = states[0].transpose(0, 1).reshape(batch, tokens, heads * width)
        return functional.pad(rows, (0, 0, 0, spare)).view(-1, span, heads, width).transpose(1, 2)

    visible = functional.pad(audio_mask, (0, spare)).view(-1, 1, 1, span)
    first = torch.arange(span, device=query.device) == 0  # Padding too must attend to something.
    attended = functional.scaled_dot_product_attention(
        in_windows(query),
        in_windows(key),
        in_windows(value),
        attn_mask=visible | first,
        dropout_p=given["dropout"],
        scale=given["scaling"],
    )
    rows = attended.transpose(1, 2).reshape(batch, -1, heads, width)[:, :tokens]
    return rows.reshape(1, batch * tokens, heads, width), None


AttentionInterface.register(_WINDOWED, _attend_in_windows)


def set_attention(asr: Any, decoder: str) -> None:
    """The choice is not saved with the model. From here on, only `encode` runs the encoder."""
    asr.model.language_model.set_attn_implementation(decoder)
    asr.model.audio_tower.config._attn_implementation = _WINDOWED


def encode(asr: Any, mel: Tensor, frames: Tensor) -> tuple[Tensor, Tensor]:
    """[batch, tokens, width], and [batch, tokens]: true where there is audio."""
    tower = asr.model.audio_tower
    states, audio_mask = _run_layers(tower.layers, _front_end(tower, mel), frames)
    return tower.ln_post(states), audio_mask


def _front_end(tower: Any, mel: Tensor) -> Tensor:
    batch, longest, bins = mel.shape
    states = functional.pad(mel, (0, 0, 0, -longest % FRAMES_PER_SECOND))
    states = states.view(-1, 1, FRAMES_PER_SECOND, bins).transpose(2, 3)
    for convolution in (tower.conv2d1, tower.conv2d2, tower.conv2d3):
        states = functional.gelu(convolution(states))
    states = tower.conv_out(states.permute(0, 3, 1, 2).flatten(2))
    states = states + tower.positional_embedding(TOKENS_PER_SECOND)
    return states.view(batch, -1, states.shape[-1])[:, : audio_tokens(longest)]


def _run_layers(layers: Any, states: Tensor, frames: Tensor) -> tuple[Tensor, Tensor]:
    audio_mask, states = length_mask(audio_tokens(frames), states.shape[1]), states.flatten(0, 1)
    whole = torch.tensor([0, len(states)], device="cpu")  # The layers read it, so it stays here.
    for layer in layers:
        (states,) = layer(states, whole, audio_mask=audio_mask)
    return states.unflatten(0, audio_mask.shape), audio_mask


def embed(asr: Any, inputs: Tensor, start: int, states: Tensor, audio_mask: Tensor) -> Tensor:
    """The decoder's input, with each row's audio in place of its tokens from `start` on."""
    words = asr.get_input_embeddings()(inputs)
    audio = asr.model.multi_modal_projector(states).to(words.dtype)
    around = (start, inputs.shape[1] - start - audio_mask.shape[1])
    is_audio = functional.pad(audio_mask, around)[..., None]
    return torch.where(is_audio, functional.pad(audio, (0, 0, *around)), words)


class ModelWithLoss(nn.Module):
    """Only `asr` is exported."""

    def __init__(self, asr: Any, prompt: Prompt, options: Options, settings: ModelSettings) -> None:
        super().__init__()
        self.asr, self.start, self.blank = asr, len(prompt.before), prompt.pad
        self.label_smoothing = options.label_smoothing
        self.masks = settings.train.spec_augment.model_dump()
        self.top_layers, self.stores_frozen = settings.train.top_layers, settings.stores_frozen
        shape = asr.config.audio_config.d_model, asr.config.text_config.vocab_size
        self.ctc = nn.Linear(*shape) if options.ctc_weight else None

    def frozen_output(self, mel: Tensor, frames: Tensor) -> Tensor:
        tower = self.asr.model.audio_tower
        frozen, _ = split_layers(tower.layers, self.top_layers)
        return _run_layers(frozen, _front_end(tower, mel), frames)[0]

    def encode(self, mel: Tensor, frames: Tensor) -> tuple[Tensor, Tensor]:
        """Where the frozen layers' output is stored, `mel` is that."""
        tower, masks = self.asr.model.audio_tower, self.masks
        if self.top_layers is None:
            mel = spec_augment(mel, frames, **masks) if self.training else mel
            return encode(self.asr, mel, frames)
        states = mel if self.stores_frozen else self.frozen_output(mel, frames)
        states = spec_augment(states, audio_tokens(frames), **masks) if self.training else states
        _, trained = split_layers(tower.layers, self.top_layers)
        states, audio_mask = _run_layers(trained, states, frames)
        return tower.ln_post(states), audio_mask

    def forward(
        self,
        mel: Tensor,
        frames: Tensor,
        inputs: Tensor,
        positions: Tensor,
        labels: Tensor,
        text: Tensor,
        text_lengths: Tensor,
        given: Tensor,  # [batch]: the tokens before each transcript, for `predict`.
    ) -> dict[str, Tensor]:
        states, audio_mask = self.encode(mel, frames)
        decoder = self.asr.model.language_model
        # Padding comes last, so no token sees it, and the causal kernels need no mask.
        mask = causal_mask(inputs) if decoder.config._attn_implementation == "eager" else None
        hidden = decoder(
            inputs_embeds=embed(self.asr, inputs, self.start, states, audio_mask),
            attention_mask={"full_attention": mask},
            use_cache=False,
        ).last_hidden_state
        head, blank = self.asr.lm_head, self.blank
        losses = {"text": cross_entropy(head, hidden, positions, labels, self.label_smoothing)}
        if self.ctc is not None:
            losses["ctc"] = ctc_loss(
                self.ctc(states), audio_mask.sum(1), text, text_lengths, blank=blank
            )
        return losses
