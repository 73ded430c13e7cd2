"""Opens an export, and gives a model the means to speak."""

from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_model
from transformers import AutoModelForTextEncoding

from speechmill.base.errors import UserError
from speechmill.base.files import read_json
from speechmill.modeling.no_weights import random_model
from speechmill.runtimes.voice import FlowVoice, VoiceShape
from speechmill.synthesis import Sampling, Speaker, TextCoverage
from speechmill.text.front_end import FrontEnd
from speechmill.text.tokenizers import load_tokenizer

from .graphs import Graphs
from .layers import PretrainedEncoder
from .model import TYPICAL_SYMBOL_S, AlignedFlow
from .options import Options
from .sound import Sound
from .unaligned import TextEncoder, UnalignedFlow, UnalignedSpeaker
from .vocos import Vocos

CONFIG, WEIGHTS, ENCODER, VOCODER = "config.json", "model.safetensors", "text_encoder", "vocoder"
# Of the noise that the flow starts from. At 1, a small model's errors are heard as roughness.
_TEMPERATURE = 0.3

Flow = AlignedFlow | UnalignedFlow


def build_flow(
    options: Options, folder: Path, encoder: PretrainedEncoder | None, dropout: float
) -> Flow:
    """`folder` is the tokenizer's, or an export."""
    mel, languages = Sound.load(folder).mel, len(TextCoverage.load(folder).languages)
    if options.aligned:
        sounds = FrontEnd.load(folder).is_sound
        return AlignedFlow(
            options, encoder, mel, sounds=sounds, languages=languages, dropout=dropout
        )
    reader = encoder or TextEncoder(options, load_tokenizer(folder).get_vocab_size(), dropout)
    return UnalignedFlow(options, reader, bins=mel.bins, languages=languages, dropout=dropout)


def speaker_of(
    flow: Flow, options: Options, folder: Path, vocos: Vocos | None, sampling: Sampling
) -> Speaker:
    sound, languages = Sound.load(folder), TextCoverage.load(folder).languages
    mel, vocos = sound.mel, vocos and vocos.to(flow.no_text.device)
    if isinstance(flow, UnalignedFlow):
        known = load_tokenizer(folder), languages, sound
        return UnalignedSpeaker(flow, options, *known, vocos, mel.sample_rate)
    typical = round(sound.frames * mel.hop / mel.sample_rate / TYPICAL_SYMBOL_S)
    shape = VoiceShape(
        mel.sample_rate,
        mel.hop,
        mel.bins,
        languages,
        options.max_text_tokens,
        options.max_seconds,
        min(typical, options.max_text_tokens),
        sampling.steps,
        sampling.guidance,
        _TEMPERATURE,
        reads_tokens=bool(options.text_encoder),
    )
    return FlowVoice.open(folder, Graphs(flow, sound, vocos), shape)


def open_export(folder: Path, device: torch.device) -> Speaker:
    config, encoder = read_json(folder / CONFIG, format_version=1), None
    options = Options.model_validate(config["options"])
    if options.text_encoder:
        encoder = PretrainedEncoder(random_model(AutoModelForTextEncoding, folder / ENCODER))
    flow = build_flow(options, folder, encoder, 0.0)
    try:
        load_model(flow, folder / WEIGHTS)
    except (SafetensorError, RuntimeError) as error:
        problem = str(error).strip().splitlines()[-1].strip()
        raise UserError(f"{folder / WEIGHTS} does not fit this model: {problem}") from None
    vocos = Vocos(folder / VOCODER) if options.vocoder else None
    sampling = Sampling(**config.get("sampling", {}))
    return speaker_of(flow.to(device).eval(), options, folder, vocos, sampling)
