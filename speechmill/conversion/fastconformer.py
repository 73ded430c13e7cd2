"""NeMo's features and transformers' `ParakeetEncoder`, as ONNX nodes."""

from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

from speechmill.conversion.graphs import MelPower
from speechmill.conversion.writing import Graph, Value

_FLOAT = 1  # ONNX's number for the type.


class _Time(NamedTuple):
    """What every layer needs to know of the frames."""

    kept: Value  # [batch, frames, 1]: 0 in the padding.
    hidden: Value  # [batch, 1, 1, frames]: added to the attention's scores.
    distances: Value  # [1, 2 * frames - 1, width]: sinusoids, from the farthest before.
    pairs: Value  # [frames, frames]: where each pair's score is, among those of all distances.


def log_mel(g: Graph, waveform: Value, power: MelPower, preemphasis: float, floor: float) -> Value:
    """[1, samples] to [1, mels, frames], with each mel normalised."""
    signal, edge = g.Unsqueeze(waveform, [1]), power.basis.shape[-1] // 2
    signal = g.Conv(signal, [[[-preemphasis, 1.0]]], pads=[1, 0])
    parts = g.Conv(signal, power.basis, pads=[edge, edge], strides=[power.hop])
    mel = g.Slice(g.Conv(g.Mul(parts, parts), power.filters), [0], [-1], [2])
    mel = g.Log(g.Add(mel, floor))
    mel = g.Sub(mel, g.ReduceMean(mel, [2]))
    variance = g.Div(g.ReduceSumSquare(mel, [2]), g.Cast(g.Sub(g.size(mel, 2), 1), to=_FLOAT))
    return g.Div(mel, g.Add(g.Sqrt(variance), 1e-5))


def encoder(g: Graph, model: Any, mel: Value, lengths: Value) -> tuple[Value, Value]:
    """[batch, mels, frames] to [batch, fewer frames, width], and each clip's number of those."""
    x = g.Unsqueeze(g.Transpose(mel, perm=[0, 2, 1]), [1])
    for layer in model.subsampling.layers:
        if not isinstance(layer, nn.Conv2d):
            x = activation(g, x, model.config.subsampler_hidden_act)
            continue
        if (stride := layer.stride[0]) > 1:
            x = g.Mul(x, g.Unsqueeze(_mask(g, g.size(x, 2), lengths), [1, 3]))
            lengths = g.Div(g.Add(lengths, stride - 1), stride)
        shape = {"strides": layer.stride, "pads": 2 * layer.padding, "group": layer.groups}
        x = g.Conv(x, layer.weight, layer.bias, **shape)
    x, last = g.Reshape(g.Transpose(x, perm=[0, 2, 1, 3]), [0, 0, -1]), model.subsampling.linear
    x = g.Mul(g.Add(g.MatMul(x, last.weight.T), last.bias), model.input_scale)
    time = _time(g, g.size(x, 1), lengths, model.encode_positions.inv_freq)
    for layer in model.layers:
        x = _layer(g, x, layer, time, model.config.hidden_act)
    return x, lengths


def activation(g: Graph, x: Value, name: str) -> Value:
    if name in ("silu", "swish"):
        return g.Mul(x, g.Sigmoid(x))
    if name in ("relu", "tanh", "sigmoid"):
        return getattr(g, name.title())(x)
    raise NotImplementedError(f'The activation "{name}" has no converter.')


def _mask(g: Graph, frames: Value, lengths: Value) -> Value:
    return g.Cast(g.Less(g.Range(0, frames, 1), g.Unsqueeze(lengths, [1])), to=_FLOAT)


def _time(g: Graph, frames: Value, lengths: Value, frequencies: Any) -> _Time:
    mask, last, steps = _mask(g, frames, lengths), g.Sub(frames, 1), g.Range(0, frames, 1)
    distances = g.Cast(g.Range(last, g.Neg(frames), -1), to=_FLOAT)
    angles = g.Mul(g.Unsqueeze(distances, [0, 2, 3]), frequencies[:, None])
    return _Time(
        g.Unsqueeze(mask, [2]),
        g.Unsqueeze(g.Mul(g.Sub(mask, 1.0), 1e9), [1, 2]),
        g.Reshape(g.Concat(g.Sin(angles), g.Cos(angles), axis=3), [0, 0, -1]),
        g.Add(g.Unsqueeze(g.Mul(steps, g.Mul(last, 2)), [1]), g.Add(steps, last)),
    )


def _layer(g: Graph, x: Value, layer: Any, time: _Time, kind: str) -> Value:
    def normed(x: Value, norm: Any) -> Value:
        return g.LayerNormalization(x, norm.weight, norm.bias, epsilon=norm.eps)

    def half_step(x: Value, part: Any) -> Value:
        return g.Mul(g.linear(activation(g, g.linear(x, part.linear1), kind), part.linear2), 0.5)

    x = g.Add(x, half_step(normed(x, layer.norm_feed_forward1), layer.feed_forward1))
    x = g.Add(x, _attention(g, normed(x, layer.norm_self_att), layer.self_attn, time))
    x = g.Add(x, _convolution(g, normed(x, layer.norm_conv), layer.conv, time, kind))
    x = g.Add(x, half_step(normed(x, layer.norm_feed_forward2), layer.feed_forward2))
    return normed(x, layer.norm_out)


def _attention(g: Graph, x: Value, part: Any, time: _Time) -> Value:
    def by_head(x: Value, layer: Any, *last_axes: int) -> Value:
        split = g.Reshape(g.linear(x, layer), [0, 0, -1, part.head_dim])
        return g.Transpose(split, perm=[0, 2, *last_axes])

    query, keys = by_head(x, part.q_proj, 1, 3), by_head(x, part.k_proj, 3, 1)
    distances = by_head(time.distances, part.relative_k_proj, 3, 1)
    by_content = g.MatMul(g.Add(query, part.bias_u[:, None]), keys)
    by_distance = g.MatMul(g.Add(query, part.bias_v[:, None]), distances)
    scores = g.Add(by_content, g.Gather(g.Reshape(by_distance, [0, 0, -1]), time.pairs, axis=2))
    weights = g.Softmax(g.Add(g.Mul(scores, part.scaling), time.hidden))
    mixed = g.Transpose(g.MatMul(weights, by_head(x, part.v_proj, 1, 3)), perm=[0, 2, 1, 3])
    return g.linear(g.Reshape(mixed, [0, 0, -1]), part.o_proj)


def _convolution(g: Graph, x: Value, part: Any, time: _Time, kind: str) -> Value:
    values, gates = g.Split(g.linear(x, part.pointwise_conv1), axis=2, num_outputs=2, outputs=2)
    x = g.Transpose(g.Mul(g.Mul(values, g.Sigmoid(gates)), time.kept), perm=[0, 2, 1])
    # ONNX Runtime's quick depthwise convolution is for two dimensions.
    wise, norm = part.depthwise_conv, part.norm
    shape = {"pads": [0, part.padding] * 2, "group": wise.groups}
    x = g.Conv(g.Unsqueeze(x, [2]), wise.weight[:, :, None], wise.bias, **shape)
    statistics = norm.running_mean, norm.running_var
    x = g.BatchNormalization(x, norm.weight, norm.bias, *statistics, epsilon=norm.eps)
    x = g.Transpose(g.Squeeze(x, [2]), perm=[0, 2, 1])
    return g.linear(activation(g, x, kind), part.pointwise_conv2)


def write_features(power: MelPower, preemphasis: float, floor: float, out: Path) -> None:
    g = Graph()
    mel = log_mel(g, g.input("waveform", "FLOAT", 1, "samples"), power, preemphasis, floor)
    g.output(mel, "mel", "FLOAT", 1, len(power.filters), "frames")
    g.save(out / "features.onnx")
