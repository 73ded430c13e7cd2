"""Parakeet in transformers' layout, read and written in NeMo's terms. The networks are the same."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file
from sentencepiece import SentencePieceProcessor
from torch import Tensor
from torch.nn import functional

from speechmill.base.errors import UserError
from speechmill.base.files import read_json, write_json
from speechmill.modeling.pretrained import read_pretrained
from speechmill.modeling.stock.parakeet_folder import HEADS, load_parakeet, require_file

from . import vocabulary
from .architecture import SAMPLE_RATE, Config, head_of, log_mel

_BLANK = "<blank>"
# Parts of the tensors' names, in transformers and in NeMo.
_NAMES = {
    "subsampling.layers.": "pre_encode.conv.",
    "subsampling.linear.": "pre_encode.out.",
    "conv.norm.": "conv.batch_norm.",
    "attn.bias_": "attn.pos_bias_",
    "attn.relative_k_proj.": "attn.linear_pos.",
    "attn.o_proj.": "attn.linear_out.",
    **{f"attn.{kind}_proj.": f"attn.linear_{kind}." for kind in "qkv"},
    "decoder.embedding.": "decoder.prediction.embed.",
    "decoder.lstm.": "decoder.prediction.dec_rnn.lstm.",
    "decoder.decoder_projector.": "joint.pred.",
    "encoder_projector.": "joint.enc.",
    "ctc_head.": "decoder.decoder_layers.0.",
    "joint.head.": "joint.joint_net.2.",  # Or .1, in a joint without dropout.
}
# The encoder's settings, likewise, and NeMo's defaults.
_SETTINGS: dict[str, tuple[str, Any]] = {
    "num_mel_bins": ("feat_in", None),
    "num_hidden_layers": ("n_layers", None),
    "hidden_size": ("d_model", None),
    "num_attention_heads": ("n_heads", 4),
    "conv_kernel_size": ("conv_kernel_size", 31),
    "attention_bias": ("use_bias", True),
    "scale_input": ("xscaling", True),
    "subsampling_factor": ("subsampling_factor", 4),
    "subsampling_conv_channels": ("subsampling_conv_channels", -1),
    "dropout": ("dropout", 0.1),
    "dropout_positions": ("dropout_emb", 0.1),
    "attention_dropout": ("dropout_att", 0.0),
}
# What each library's encoder must have, for the other to run it. NeMo's defaults are first.
_FOR_NEMO = {
    "hidden_act": "silu",
    "subsampling_conv_kernel_size": 3,
    "subsampling_conv_stride": 2,
}
_FOR_TRANSFORMERS: dict[str, tuple[Any, ...]] = {
    "self_attention_model": ("rel_pos",),
    "att_context_size": (None, [-1, -1]),
    "conv_norm_type": ("batch_norm",),
    "conv_context_size": (None,),
    "causal_downsampling": (False,),
    "untie_biases": (True,),
}


def read_config(folder: Path) -> Config:
    """As much of NeMo's configuration as decides the architecture."""
    config = read_pretrained(transformers.AutoConfig, folder)
    stock = config.encoder_config
    expansion = stock.intermediate_size // stock.hidden_size
    tied = {"convolution_bias": stock.attention_bias}
    tied["intermediate_size"] = expansion * stock.hidden_size
    for key, value in (_FOR_NEMO | tied).items():
        if getattr(stock, key) != value:
            raise UserError(
                f"pretrained: {folder} has encoder_config.{key}: {getattr(stock, key)}, and NeMo "
                f"builds that encoder only with {value}. Choose another model."
            )
    require_file(folder, "processor_config.json", "preprocessor_config.json")
    extractor = transformers.ParakeetFeatureExtractor.from_pretrained(folder)
    saved: Config = {
        "preprocessor": {
            "sample_rate": extractor.sampling_rate,
            "features": extractor.feature_size,
            "window_size": extractor.win_length / SAMPLE_RATE,
            "window_stride": extractor.hop_length / SAMPLE_RATE,
            "n_fft": extractor.n_fft,
            "preemph": extractor.preemphasis,
        },
        "encoder": {
            "_target_": ".ConformerEncoder",
            "subsampling": "dw_striding",
            "ff_expansion_factor": expansion,
            **{ours: getattr(stock, theirs) for theirs, (ours, _) in _SETTINGS.items()},
        },
    }
    if config.model_type == "parakeet_ctc":
        return saved | {"decoder": {"_target_": ".ConvASRDecoder"}}
    width, durations = config.decoder_hidden_size, list(getattr(config, "durations", ()))
    # transformers records no dropout for these two. It is as in NeMo's recipes.
    prednet = {"pred_hidden": width, "pred_rnn_layers": config.num_decoder_layers, "dropout": 0.2}
    jointnet = {"joint_hidden": width, "activation": config.hidden_act, "dropout": 0.2}
    return saved | {
        "decoder": {"prednet": prednet},
        "joint": {"jointnet": jointnet, "num_extra_outputs": len(durations)},
        "loss": {"tdt_kwargs": {"durations": durations}},
    }


def read_pieces(folder: Path) -> bytes:
    """Its tokenizer as a SentencePiece model, which lacks the blank."""
    config = read_pretrained(transformers.AutoConfig, folder)
    blank = getattr(config, "blank_token_id", config.pad_token_id)
    pieces = vocabulary.from_tokenizer(read_json(require_file(folder, "tokenizer.json")), blank)
    if not pieces or blank != config.vocab_size - 1:
        raise UserError(
            f"model.reuse_heads: NeMo needs word pieces, one of them unknown, and then the blank, "
            f"which {folder} does not have. Set reuse_heads to false, to use its encoder alone."
        )
    return pieces


def read_weights(folder: Path) -> dict[str, Tensor]:
    weights = load_parakeet(folder).state_dict()
    if (rows := weights.get("decoder.embedding.weight")) is not None:
        # NeMo starts a text from zeros, and transformers from the blank's row. Any difference
        # between them moves into the LSTM's bias.
        bias = "decoder.lstm.bias_ih_l0"
        weights[bias] = weights[bias] + weights["decoder.lstm.weight_ih_l0"] @ rows[-1]
        weights["decoder.embedding.weight"] = rows - rows[-1]
    return {_renamed(name, _NAMES): tensor for name, tensor in weights.items()}


def _renamed(name: str, parts: Mapping[str, str]) -> str:
    for old, new in parts.items():
        name = name.replace(old, new)
    return name


def obstacle(architecture: Config) -> str | None:
    """A setting of a NeMo model that transformers' classes lack."""
    encoder, prednet = architecture["encoder"], architecture["prednet"] or {}
    found = [
        k for k, values in _FOR_TRANSFORMERS.items() if encoder.get(k, values[0]) not in values
    ]
    found += ["subsampling"] * (encoder.get("subsampling") != "dw_striding")
    found += ["rnn_hidden_size"] * (prednet.get("rnn_hidden_size", -1) > 0)
    return next(iter(found), None)


def write(
    out: Path,
    architecture: Config,
    weights: Mapping[str, Tensor],
    pieces: bytes,
    last_biases: Mapping[str, Tensor],
) -> None:
    """`last_biases` has the encoder's last bias for each language, if they differ."""
    head, blank = head_of(architecture), len(vocabulary.pieces_of(pieces))
    encoder, names = architecture["encoder"], {ours: theirs for theirs, ours in _NAMES.items()}
    names["joint.joint_net.1."] = "joint.head."
    tensors = {
        _renamed(name, names): tensor
        for name, tensor in weights.items()
        if not name.startswith(("preprocessor.", "ctc_decoder."))
    }
    stock = {theirs: encoder.get(*ours) for theirs, ours in _SETTINGS.items()}
    stock["subsampling_conv_channels"] = len(tensors["encoder.subsampling.layers.0.bias"])
    stock["intermediate_size"] = encoder.get("ff_expansion_factor", 4) * encoder["d_model"]
    stock["convolution_bias"] = stock["attention_bias"]
    settings = {"encoder_config": stock, "vocab_size": blank + 1, "pad_token_id": blank}
    if head != "ctc":
        prednet, durations = architecture["prednet"], architecture["durations"]
        width = max(prednet["pred_hidden"], architecture["jointnet"]["joint_hidden"])
        tensors = {name: _widened(name, tensor, width) for name, tensor in tensors.items()}
        settings |= {"decoder_hidden_size": width, "num_decoder_layers": prednet["pred_rnn_layers"]}
        settings |= {"blank_token_id": blank} | ({"durations": durations} if durations else {})
        transformers.GenerationConfig(
            decoder_start_token_id=blank,
            pad_token_id=blank,
            eos_token_id=blank + 1,  # Never written. Without one, a finished row is not padded.
            suppress_tokens=[*range(blank + 1, blank + 1 + len(durations))] or None,
        ).save_pretrained(out)
    kind = getattr(transformers, HEADS[f"parakeet_{head}"])
    kind.config_class(architectures=[kind.__name__], **settings).save_pretrained(out)
    _write_processor(out, architecture, pieces)
    key = f"encoder.layers.{encoder['n_layers'] - 1}.norm_out.bias"
    _write_weights(out, tensors, key, last_biases)


def _widened(name: str, tensor: Tensor, width: int) -> Tensor:
    """transformers has one width for the predictor and the joint. Units of zeros change nothing."""
    if name.startswith("decoder.lstm."):
        gates = tensor.unflatten(0, (4, -1))
        spare = (0, width - gates.shape[1]) * tensor.ndim
        return functional.pad(gates, spare).flatten(0, 1)
    if "_projector." in name:
        tensor = functional.pad(tensor.t(), (0, width - len(tensor))).t()
    if name.startswith(("decoder.", "joint.")) and tensor.ndim == 2:
        tensor = functional.pad(tensor, (0, width - tensor.shape[1]))
    return tensor


def _write_processor(out: Path, architecture: Config, pieces: bytes) -> None:
    mel, spelling = log_mel(architecture), vocabulary.as_tokenizer(pieces)
    extractor = transformers.ParakeetFeatureExtractor(
        feature_size=mel.filters.shape[1],
        hop_length=mel.hop,
        n_fft=mel.n_fft,
        win_length=len(mel.window),
        preemphasis=mel.preemphasis,
    )
    unknown = vocabulary.pieces_of(pieces)[SentencePieceProcessor(model_proto=pieces).unk_id()]
    spelling.add_special_tokens([unknown, _BLANK])
    tokenizer = transformers.ParakeetTokenizer(
        tokenizer_object=spelling,
        unk_token=unknown,
        pad_token=_BLANK,
        clean_up_tokenization_spaces=False,
    )
    processor = transformers.ParakeetProcessor(extractor, tokenizer, _BLANK, head_of(architecture))
    processor.save_pretrained(out)


def _write_weights(
    out: Path, tensors: dict[str, Tensor], key: str, by_language: Mapping[str, Tensor]
) -> None:
    """Languages share one file, and `variant="hi"` chooses the tensor `key` of one of them."""

    def save(name: str, part: Mapping[str, Tensor]) -> None:
        save_file({n: t.contiguous() for n, t in part.items()}, out / name, {"format": "pt"})

    if len(by_language) < 2:
        save("model.safetensors", tensors | {key: next(iter(by_language.values()), tensors[key])})
        return
    del tensors[key]
    save("model-shared.safetensors", tensors)
    variants = {f".{code}": bias for code, bias in by_language.items()}
    variants[""] = torch.stack([*by_language.values()]).mean(0)  # Where none is chosen.
    for variant, bias in variants.items():
        save(own := f"model-bias{variant}.safetensors", {key: bias})
        places = dict.fromkeys(tensors, "model-shared.safetensors") | {key: own}
        index = {"metadata": {}, "weight_map": places}
        write_json(out / f"model.safetensors.index{variant}.json", index)
