"""All that the recipe takes from NeMo, which is slow to import and so is imported when used."""

import logging
import warnings
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from speechmill.base.errors import UserError
from speechmill.params.recipes import missing_extra

from .options import EXTRA


@cache
def _asr() -> Any:
    warnings.filterwarnings("ignore", "dropout option adds dropout after all but last")
    logging.getLogger("nv_one_logger").setLevel(logging.ERROR)
    try:
        from nemo.utils import logging as nemo_logging

        nemo_logging.set_verbosity(logging.CRITICAL)  # It logs to standard output.
        import nemo.collections.asr as asr
    except ModuleNotFoundError as error:  # NeMo may be there without its own `asr` extra.
        raise missing_extra(f"parakeet cannot import {error.name}", EXTRA) from None
    return asr


class _NumbersOnTheCpu(TorchFunctionMode):
    """NeMo works out sizes in tensors, which on the meta device would have no values."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        place = {"device": "cpu"} if func is torch.tensor else {}
        return func(*args, **place | (kwargs or {}))


def new_model(config: dict[str, Any], tokenizer: Path) -> Any:
    """`tokenizer` is a folder with `tokenizer.model`."""
    models = _asr().models
    kind = models.EncDecRNNTBPEModel if "joint" in config else models.EncDecCTCModelBPE
    kind = models.EncDecHybridRNNTCTCBPEModel if "aux_ctc" in config else kind
    from omegaconf import OmegaConf

    files = {"dir": str(tokenizer), "type": "bpe", "vocab_path": None, "spe_tokenizer_vocab": None}
    with _NumbersOnTheCpu():
        return kind(OmegaConf.create({**config, "tokenizer": files}))


def new_networks(config: dict[str, Any], tokens: int) -> Any:
    """The trained parts of `new_model`'s, which can neither decode nor be exported.

    That one copies the vocabulary through OmegaConf many times: over a minute for 32,768 pieces.
    """
    build = _asr().models.ASRModel.from_config_dict
    from omegaconf import OmegaConf

    cfg, asr = OmegaConf.create(config), torch.nn.Module()
    parts = {name: cfg[name] for name in ("preprocessor", "encoder", "decoder")}
    if "joint" in cfg:
        parts["joint"], cfg.decoder.vocab_size, cfg.joint.num_classes = cfg.joint, tokens, tokens
        cfg.joint.jointnet.encoder_hidden = cfg.model_defaults.enc_hidden
        cfg.joint.jointnet.pred_hidden = cfg.model_defaults.pred_hidden
    else:
        cfg.decoder.num_classes = tokens
    if "aux_ctc" in cfg:
        parts["ctc_decoder"], cfg.aux_ctc.decoder.num_classes = cfg.aux_ctc.decoder, tokens
    with _NumbersOnTheCpu():
        for name, part in parts.items():
            asr.add_module(name, build(part))
    vars(asr)["cfg"] = cfg
    return asr


def config_of(asr: Any) -> dict[str, Any]:
    from omegaconf import OmegaConf

    config: Any = OmegaConf.to_container(asr.cfg, enum_to_str=True)
    return dict(config)


def restore_model(file: Path, device: torch.device) -> Any:
    models = _asr().models
    try:
        asr = models.ASRModel.restore_from(str(file), map_location=device)
    except Exception as error:  # Any of NeMo's constructors may have raised it.
        reason = " ".join(str(error).split())[:300]
        raise UserError(f"NeMo cannot load {file}: {reason}") from None
    if not isinstance(asr, models.EncDecRNNTModel) or not hasattr(asr, "tokenizer"):
        raise UserError(f"{file} is a {type(asr).__name__}, not a transducer over word pieces.")
    # The encoder would wait for every other rank, though each decodes its own clips.
    asr.encoder.sync_max_audio_length = False
    return asr.eval()


def new_decoder(asr: Any, beams: int, *, cuda_graphs: bool) -> Any:
    """NeMo's batched search. A CUDA graph needs weights that stay where they are."""
    from nemo.collections.asr.parts.submodules.rnnt_decoding import RNNTBPEDecoding
    from omegaconf import OmegaConf

    decoding = asr.cfg.decoding
    config = {
        "strategy": "greedy_batch" if beams == 1 else "malsd_batch",
        "durations": list(decoding.get("durations") or []),
        "greedy": {"max_symbols": 10, "use_cuda_graph_decoder": cuda_graphs},
        "beam": {"beam_size": beams, "max_symbols": 10, "allow_cuda_graphs": cuda_graphs},
    }
    return RNNTBPEDecoding(OmegaConf.create(config), asr.decoder, asr.joint, asr.tokenizer)
