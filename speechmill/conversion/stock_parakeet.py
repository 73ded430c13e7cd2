"""A Parakeet in transformers' layout to ONNX, in the graphs that sherpa-onnx expects of NeMo's."""

import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from langcodes.data_dicts import LIKELY_SUBTAGS

from speechmill.base.errors import UserError
from speechmill.base.files import write_json
from speechmill.conversion.fastconformer import activation, encoder, write_features
from speechmill.conversion.forms import is_int8
from speechmill.conversion.graphs import MelPower, write_tokens
from speechmill.conversion.writing import Graph
from speechmill.modeling.stock.parakeet import Networks
from speechmill.runtimes.converted import Converted
from speechmill.runtimes.parakeet.transcribers import WINDOW_S, Parts
from speechmill.text.languages import Languages

_LOG_FLOOR = 2**-24


def convert_stock_parakeet(folder: Path, form: str, out: Path, trained: Sequence[str]) -> Converted:
    networks = Networks.load(folder, torch.device("cpu"))
    model, extractor, parts = networks.model, networks.extractor, networks.parts(trained)
    window = torch.hann_window(extractor.win_length, periodic=False)
    power = MelPower(window, extractor.n_fft, extractor.hop_length, extractor.mel_filters)
    write_features(power, extractor.preemphasis or 0.0, _LOG_FLOOR, out)
    _write_encoder(networks, is_int8(form), out)
    shutil.copyfile(folder / "tokenizer.json", out / "tokenizer.json")
    names = enumerate(parts.pieces.names)
    write_tokens(("<blk>" if n == networks.blank else name or "<unk>" for n, name in names), out)
    settings: dict[str, Any] = {
        "blank": networks.blank,
        "fewest_samples": networks.fewest_samples,
        "frame_s": parts.frame_s,
        "keeps_to_script": parts.keeps_to_script,
    }
    if parts.keeps_to_script:
        write_json(out / "foreign_tokens.json", _foreign_tokens(parts))
    if not networks.is_ctc:
        _write_decoder(model.decoder, out / "decoder.onnx")
        joiners: dict[str, Any] = {f"joiner.{code}": x for code, x in networks.offsets.items()}
        for name, offset in (joiners or {"joiner": 0.0}).items():
            _write_joiner(model, offset, out / f"{name}.onnx")
        heads = networks.heads("")
        settings |= {
            "by_language": bool(joiners),
            "durations": [*heads.durations],
            "state": [heads.state[1], 1, heads.state[2]],
            "most_per_frame": heads.most_per_frame,
        }
    kind = "parakeet_ctc" if networks.is_ctc else "transducer"
    languages = {code: code for code in parts.languages or ()} or None
    return Converted(form, kind, "onnxruntime", WINDOW_S, languages, settings, parts.sample_rate)


def _write_encoder(networks: Networks, int8: bool, out: Path) -> None:
    """The predictor and the joiner are small, and stay in float."""
    model, g, shape = networks.model, Graph(int8=int8), networks.model.encoder.config
    mel = g.input("audio_signal", "FLOAT", "batch", shape.num_mel_bins, "mel_frames")
    x, lengths = encoder(g, model.encoder, mel, g.input("length", "INT64", "batch"))
    last = model.ctc_head if networks.is_ctc else model.encoder_projector
    x, size = g.Add(g.MatMul(x, last.weight.flatten(1).T), last.bias), len(last.bias)
    about = {
        "subsampling_factor": shape.subsampling_factor,
        "normalize_type": "per_feature",
        "feat_dim": shape.num_mel_bins,
    }
    if networks.is_ctc:
        g.output(g.LogSoftmax(x), "logprobs", "FLOAT", "batch", "frames", size)
        about |= {"model_type": "EncDecCTCModelBPE", "vocab_size": size}
    else:
        g.output(g.Transpose(x, perm=[0, 2, 1]), "outputs", "FLOAT", "batch", size, "frames")
        about |= {
            "model_type": "EncDecRNNTBPEModel",
            "vocab_size": model.config.vocab_size - 1,
            "pred_rnn_layers": model.config.num_decoder_layers,
            "pred_hidden": size,
            # sherpa-onnx looks here for the kind of transducer.
            "url": "tdt" if hasattr(model.config, "durations") else "",
        }
    g.output(lengths, "encoded_lengths", "INT64", "batch")
    g.save(out / ("model.onnx" if networks.is_ctc else "encoder.onnx"), about)


def _write_decoder(decoder: Any, file: Path) -> None:
    g, lstm = Graph(), decoder.lstm
    targets = g.input("targets", "INT32", "batch", "tokens")
    lengths = g.input("target_length", "INT32", "batch")
    shape = lstm.num_layers, "batch", lstm.hidden_size
    states = [g.input(name, "FLOAT", *shape) for name in ("hidden", "cell")]
    x, found = g.Gather(decoder.embedding.weight, g.Transpose(targets)), []
    for at, weights in enumerate(lstm.all_weights):
        # ONNX orders the gates otherwise than PyTorch.
        w, r, *biases = (t.unflatten(0, (4, -1))[[0, 3, 1, 2]].flatten(0, 1)[None] for t in weights)
        first = (g.Gather(state, [at]) for state in states)
        x, *last = g.LSTM(
            x, w, r, torch.cat(biases, 1), None, *first, hidden_size=lstm.hidden_size, outputs=3
        )
        x = g.Squeeze(x, [1])
        found.append(last)
    x = g.Transpose(g.linear(x, decoder.decoder_projector), perm=[1, 2, 0])
    g.output(x, "outputs", "FLOAT", "batch", lstm.hidden_size, "tokens")
    g.output(lengths, "lengths", "INT32", "batch")
    for name, layers in zip(("next_hidden", "next_cell"), zip(*found, strict=True), strict=True):
        g.output(g.Concat(*layers, axis=0), name, "FLOAT", *shape)
    g.save(file)


def _write_joiner(model: Any, offset: Any, file: Path) -> None:
    g, head = Graph(), model.joint.head
    frames, predicted = (
        g.Transpose(g.input(name, "FLOAT", "batch", head.in_features, axis), perm=[0, 2, 1])
        for name, axis in (("encoder_outputs", "frames"), ("decoder_outputs", "tokens"))
    )
    x = g.Add(g.Unsqueeze(g.Add(frames, offset), [2]), g.Unsqueeze(predicted, [1]))
    logits = g.linear(activation(g, x, model.config.hidden_act), head)
    g.output(logits, "outputs", "FLOAT", "batch", "frames", "tokens", head.out_features)
    g.save(file)


def _foreign_tokens(parts: Parts) -> list[dict[str, Any]]:
    """For the folder's own script: what the table's and ISO 639-1's languages must not write."""
    codes = {one.code for one in Languages()} | {code for code in LIKELY_SUBTAGS if len(code) == 2}
    groups: dict[tuple[int, ...], list[str]] = {}
    for code in sorted(codes):
        with suppress(UserError):
            groups.setdefault(tuple(parts.foreign(code).tolist()), []).append(code)
    return [{"languages": codes, "tokens": ids} for ids, codes in groups.items() if ids]
