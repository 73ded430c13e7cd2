"""NeMo's configuration of the model: from `Options`, from a pretrained archive, or from both."""

import copy
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from transformers.audio_utils import mel_filter_bank

from speechmill.audio.features import LogMel
from speechmill.base.errors import UserError
from speechmill.params.training import TrainSettings

from .options import Options

Config = dict[str, Any]
SAMPLE_RATE = 16_000
_MODULES = "nemo.collections.asr.modules"
# What `LogMel` computes. Each is also NeMo's default.
_FRONT_END = {
    "sample_rate": SAMPLE_RATE,
    "window": "hann",
    "normalize": "per_feature",
    "lowfreq": 0,
    "highfreq": None,
    "log": True,
    "log_zero_guard_type": "add",
    "log_zero_guard_value": 2**-24,
    "frame_splicing": 1,
    "exact_pad": False,
    "mag_power": 2.0,
    "mel_norm": "slaney",
}
_FRAMING = {"window_size": 0.02, "window_stride": 0.01, "features": 64, "preemph": 0.97}


def new_architecture(options: Options) -> Config:
    """Dropout is as in NeMo's FastConformer recipes."""
    encoder = options.encoder
    return {
        "preprocessor": _FRAMING | {"window_size": 0.025, "features": options.mel_bins},
        "encoder": {
            "feat_in": options.mel_bins,
            "n_layers": encoder.layers,
            "d_model": encoder.width,
            "n_heads": encoder.heads,
            "ff_expansion_factor": encoder.expansion,
            "conv_kernel_size": encoder.kernel,
            "use_bias": encoder.bias,
            "xscaling": encoder.scale_input,
            "subsampling": "dw_striding",
            "subsampling_factor": options.subsampling,
            "subsampling_conv_channels": options.subsampling_channels,
            "dropout": 0.1,
            "dropout_pre_encoder": 0.1,
            "dropout_emb": 0.0,
            "dropout_att": 0.1,
        },
        "prednet": {
            "pred_hidden": options.predictor.width,
            "pred_rnn_layers": options.predictor.layers,
            "dropout": 0.2,
        },
        "jointnet": {"joint_hidden": options.joint_width, "activation": "relu", "dropout": 0.2},
        "durations": list(range(options.max_duration + 1)),
    }


def pretrained_encoder(saved: Mapping[str, Any], file: Path) -> Config:
    """The parts of an architecture that `file`, whose configuration is `saved`, decides."""
    encoder, front_end = dict(saved.get("encoder") or {}), saved.get("preprocessor") or {}
    plain = encoder.get("feat_out", -1) in (-1, encoder.get("d_model")) and not encoder.get(
        "reduction"
    )
    if not str(encoder.pop("_target_", "")).endswith(".ConformerEncoder") or not plain:
        raise UserError(f"pretrained: {file} has no Conformer encoder that ends in its last layer.")
    for key, value in _FRONT_END.items():
        if front_end.get(key, value) != value:
            raise UserError(
                f"pretrained: {file} has preprocessor.{key}: {front_end[key]}, and this recipe "
                f"computes features only with {value}. Choose another model."
            )
    framing = {key: front_end[key] for key in (*_FRAMING, "n_fft") if key in front_end}
    return {"preprocessor": _FRAMING | framing, "encoder": encoder}


def pretrained_heads(saved: Mapping[str, Any], file: Path) -> Config:
    decoder, joint = saved.get("decoder") or {}, saved.get("joint") or {}
    if str(decoder.get("_target_")).endswith(".ConvASRDecoder"):
        return {"prednet": None, "jointnet": None, "durations": []}
    prednet, jointnet = decoder.get("prednet"), joint.get("jointnet") or {}
    durations = ((saved.get("loss") or {}).get("tdt_kwargs") or {}).get("durations") or []
    counted = len(durations) > 1 and durations == list(range(len(durations)))
    is_rnnt = not durations and not joint.get("num_extra_outputs")
    if not (prednet and (counted or is_rnnt) and jointnet.get("activation") == "relu"):
        raise UserError(
            f"model.reuse_heads: {file} is not a TDT model with a ReLU joint and durations "
            "0, 1, 2, ..., nor a plain RNN-T or CTC one. Set reuse_heads to false, to use its "
            "encoder alone."
        )
    return {"prednet": prednet, "jointnet": jointnet, "durations": durations}


def head_of(architecture: Config) -> str:
    """Only a pretrained model's own heads can be other than TDT."""
    return "tdt" if architecture["durations"] else "rnnt" if architecture["prednet"] else "ctc"


def nemo_config(architecture: Config, options: Options, train: TrainSettings) -> Config:
    """All but the tokenizer, from which NeMo fills in the vocabulary."""
    parts = copy.deepcopy(architecture)
    encoder, prednet, jointnet = parts["encoder"], parts["prednet"], parts["jointnet"]
    if train.dropout is not None:
        encoder |= dict.fromkeys(("dropout", "dropout_pre_encoder", "dropout_att"), train.dropout)
    encoder["use_pytorch_sdpa"] = train.attention == "sdpa"
    encoder["sync_max_audio_length"] = False  # It would wait for ranks that have no dev batch.
    config = {
        "sample_rate": SAMPLE_RATE,
        "preprocessor": {
            "_target_": f"{_MODULES}.AudioToMelSpectrogramPreprocessor",
            "sample_rate": SAMPLE_RATE,
            "normalize": "per_feature",
            "pad_to": 0,
            **parts["preprocessor"],
        },
        "encoder": {"_target_": f"{_MODULES}.ConformerEncoder", **encoder},
        # NeMo's `transcribe` looks here, and its constructor would open a data set.
        "validation_ds": {"manifest_filepath": None, "defer_setup": True},
    }
    ctc = {
        "decoder": {
            "_target_": f"{_MODULES}.ConvASRDecoder",
            "feat_in": encoder["d_model"],
            "num_classes": -1,
        },
        "decoding": {"strategy": "greedy_batch"},
    }
    if not prednet:
        return config | ctc
    if train.dropout is not None:
        prednet["dropout"] = jointnet["dropout"] = train.dropout
    durations = parts["durations"]
    config |= {
        "model_defaults": {
            "enc_hidden": encoder["d_model"],
            "pred_hidden": prednet["pred_hidden"],
            "joint_hidden": jointnet["joint_hidden"],
            "tdt_durations": durations,
            "num_tdt_durations": len(durations),
        },
        "decoder": {"_target_": f"{_MODULES}.RNNTDecoder", "prednet": prednet},
        "joint": {
            "_target_": f"{_MODULES}.RNNTJoint",
            "jointnet": jointnet,
            "num_extra_outputs": len(durations),
        },
        "decoding": {
            "strategy": "greedy_batch",
            **({"model_type": "tdt", "durations": durations} if durations else {}),
            "greedy": {"max_symbols": 10},  # On one frame. It ends a repetition loop.
            "beam": {"beam_size": 4},
        },
    }
    if durations:
        tdt = {"durations": durations, "sigma": options.sigma}
        config["loss"] = {"loss_name": "tdt", "tdt_kwargs": tdt}
    if options.ctc_weight:
        config["aux_ctc"] = {"ctc_loss_weight": options.ctc_weight, **ctc}
    return config


def log_mel(architecture: Config) -> LogMel:
    framing = architecture["preprocessor"]
    window, hop = (int(framing[key] * SAMPLE_RATE) for key in ("window_size", "window_stride"))
    n_fft = framing.get("n_fft") or 1 << (window - 1).bit_length()
    filters = mel_filter_bank(
        n_fft // 2 + 1, framing["features"], 0, SAMPLE_RATE / 2, SAMPLE_RATE, "slaney", "slaney"
    )
    return LogMel(
        torch.from_numpy(filters.T).float(),
        n_fft=n_fft,
        window=window,
        hop=hop,
        preemphasis=framing["preemph"] or 0.0,
    )
