"""What the ONNX converters share: tracing, features inside a graph, and int8."""

import logging
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import onnx
import torch
from torch import Tensor, nn
from torch.nn import functional

from speechmill.conversion.writing import LARGEST_SINGLE_FILE


class MelPower(nn.Module):
    """[1, samples], padded already, to [1, mels, frames].

    Both steps are convolutions: ONNX's own STFT is slow, and int8 leaves convolutions alone.
    """

    basis: Tensor
    filters: Tensor

    def __init__(self, window: Tensor, n_fft: int, hop: int, filters: Tensor) -> None:
        """`filters` is [mels, bins]. A window shorter than `n_fft` stands in its middle."""
        super().__init__()
        before = (n_fft - len(window)) // 2
        window = functional.pad(window.double(), (before, n_fft - len(window) - before))
        waves = torch.fft.rfft(torch.diag(window)).T
        self.register_buffer("basis", torch.cat([waves.real, waves.imag])[:, None].float())
        self.register_buffer("filters", filters.repeat(1, 2)[..., None].float())
        self.hop = hop

    def forward(self, waveform: Tensor) -> Tensor:
        parts = functional.conv1d(waveform[:, None], self.basis, stride=self.hop)
        return functional.conv1d(parts * parts, self.filters)


@contextmanager
def quietly() -> Iterator[None]:
    """The exporters' advice is for their own developers, and the check finds what matters."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)


def trace(module: nn.Module, output: str, file: Path) -> None:
    """`module` takes one waveform, [1, samples], of any length."""
    with quietly(), torch.no_grad():
        torch.onnx.export(
            module.eval(),
            (torch.randn(1, 20_321),),
            file,
            input_names=["waveform"],
            output_names=[output],
            dynamic_shapes=({1: "samples"},),
            opset_version=18,
            verbose=False,
        )


def finish(
    traced: Path, file: Path, *, int8: bool = False, metadata: Mapping[str, object] | None = None
) -> None:
    """Writes a traced graph as one file, or two if it is large. `traced` is in scratch space."""
    if int8:
        from onnxruntime.quantization import quantize_dynamic

        floats, traced = onnx.load(traced), traced.with_suffix(".int8.onnx")
        del floats.graph.value_info[:]  # The quantizer infers shapes again, and they must agree.
        with quietly():
            quantize_dynamic(
                floats,
                traced,
                op_types_to_quantize=["MatMul"],
                per_channel=True,
                reduce_range=True,  # Or the sums overflow on CPUs without VNNI.
                use_external_data_format=True,
            )
    model = onnx.load(traced)
    graph = model.graph
    for part in (graph, *graph.node, *graph.input, *graph.output, *graph.value_info):
        del part.metadata_props[:]  # They hold stack traces, with this machine's paths.
        part.ClearField("doc_string")
    onnx.helper.set_model_props(model, {k: str(v) for k, v in (metadata or {}).items()})
    is_large = sum(tensor.ByteSize() for tensor in graph.initializer) > LARGEST_SINGLE_FILE
    onnx.save(model, file, save_as_external_data=is_large, location=f"{file.name}.data")


def write_tokens(tokens: Iterable[str], out: Path) -> None:
    lines = "".join(f"{token} {number}\n" for number, token in enumerate(tokens))
    (out / "tokens.txt").write_text(lines, encoding="utf-8", newline="\n")
