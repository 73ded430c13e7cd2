"""A .nemo to ONNX through NeMo's export: an encoder, a decoder and a joiner, as sherpa-onnx names
them, and a fourth graph for NeMo's features."""

from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import nn

from speechmill.base.errors import UserError
from speechmill.conversion.fastconformer import write_features
from speechmill.conversion.forms import is_int8
from speechmill.conversion.graphs import MelPower, finish, quietly, write_tokens
from speechmill.params.recipes import import_from
from speechmill.runtimes.converted import Converted
from speechmill.runtimes.parakeet.transcribers import WINDOW_S

_FRONT_END = {
    "normalize": "per_feature",
    "log": True,
    "log_zero_guard_type": "add",
    "frame_splicing": 1,
    "exact_pad": False,
    "mag_power": 2.0,
}


def convert_parakeet(place: Path, form: str, out: Path, scratch: Path, code: Path) -> Converted:
    """`code` is the recipe's folder."""
    archive = import_from(code, "archive")
    file = archive.find_model(place, (".nemo",))
    asr = import_from(code, "upstream").restore_model(file, torch.device("cpu"))
    front_end = asr.preprocessor.featurizer
    for key, value in _FRONT_END.items():
        if getattr(front_end, key) != value:
            raise UserError(
                f"{file} has preprocessor.{key}: {getattr(front_end, key)}, and its features can "
                f"be converted only with {value}."
            )
    config, biases = archive.read_config(file), {}
    if (place / archive.LANGUAGE_BIASES).exists():
        biases = load_file(place / archive.LANGUAGE_BIASES)
        nn.init.zeros_(asr.encoder.layers[-1].norm_out.bias)
    durations = list(asr.cfg.decoding.get("durations") or ())

    def export(part: Any, name: str, example: Any = None, **metadata: object) -> None:
        traced = scratch / name / f"{name}.onnx"  # A large graph leaves a file for each tensor.
        traced.parent.mkdir()
        with quietly():
            part.export(str(traced), input_example=example)
        # The other two are small, and run a frame at a time, where int8 saves nothing.
        int8 = is_int8(form) and name == "encoder"
        finish(traced, out / traced.name, int8=int8, metadata=metadata)

    power = MelPower(front_end.window, front_end.n_fft, front_end.hop_length, front_end.fb[0])
    floor = float(front_end.log_zero_guard_value_fn(front_end.fb))
    write_features(power, front_end.preemph or 0.0, floor, out)
    layers, width = asr.decoder.pred_rnn_layers, asr.decoder.pred_hidden
    export(
        asr.encoder,
        "encoder",
        model_type="EncDecRNNTBPEModel",
        vocab_size=asr.decoder.blank_idx,
        subsampling_factor=asr.encoder.subsampling_factor,
        normalize_type=front_end.normalize,
        feat_dim=front_end.nfilt,
        pred_rnn_layers=layers,
        pred_hidden=width,
        url="tdt" if durations else "",  # sherpa-onnx looks here for the kind of transducer.
    )
    export(asr.decoder, "decoder")
    # A language's vector is added to the encoder's output, so the joiner's first bias can hold it.
    first, example = asr.joint.enc, asr.joint.input_example(max_batch=2, max_dim=3)
    plain = first.bias.detach().clone()
    for language, bias in biases.items():
        first.bias.data = plain + first.weight.detach() @ bias
        export(asr.joint, f"joiner.{language}", example)
    if not biases:
        export(asr.joint, "joiner", example)
    (out / "tokenizer.model").write_bytes(archive.read_pieces(file, config))
    write_tokens([*asr.joint.vocabulary, "<blk>"], out)

    settings = {
        "by_language": bool(biases),
        "durations": durations,
        "state": [layers, 1, width],
        "fewest_samples": 2 * front_end.hop_length,
        "frame_s": front_end.hop_length * asr.encoder.subsampling_factor / front_end.sample_rate,
        "punctuation": "".join(sorted(asr.decoding.supported_punctuation or ())),
    }
    known = sorted(biases) or config.get("speechmill", {}).get("languages")
    languages = {language: language for language in known} if known else None
    rate = front_end.sample_rate
    return Converted(form, "transducer", "onnxruntime", WINDOW_S, languages, settings, rate)
