"""Opens a converted model's folder in its runtime, on a GPU where that runtime can use one."""

import ctypes
import sys
from pathlib import Path

from speechmill.base.errors import UserError
from speechmill.base.progress import note
from speechmill.evaluation.speaker import Speaker
from speechmill.evaluation.transcriber import Transcriber
from speechmill.runtimes.converted import Converted, require_packages

_PACKAGES = {
    "whisper": ["ctranslate2", "faster_whisper"],
    "ctc": ["onnxruntime"],
    "parakeet_ctc": ["onnxruntime"],
    "transducer": ["onnxruntime", "sentencepiece"],
    "voice": ["onnxruntime"],
}
_CUBLAS = "libcublas.so.12"  # CTranslate2 is built for CUDA 12, whichever PyTorch brings.


def load_converted(folder: Path, gpu: int | None, *, insist: bool) -> Transcriber | Speaker:
    """`gpu` is None for the CPU, which also stands in for a GPU unless the user does `insist`."""
    about = Converted.load(folder)
    require_packages(about.form, _PACKAGES[about.kind], str(folder))
    can_use = _ct2_can_use if about.kind == "whisper" else _onnx_can_use
    if gpu is not None and not can_use(gpu):
        if insist:
            raise UserError(
                f'device: {folder} cannot run on GPU {gpu} here. Choose "cpu", or see '
                "docs/how-to/use-a-model.md for what its runtime needs."
            )
        gpu = None
    if about.kind == "whisper":
        from speechmill.runtimes.whisper import CT2Whisper

        return CT2Whisper(folder, about, gpu)
    if about.kind == "voice":
        from speechmill.runtimes.voice import open_onnx_voice

        return open_onnx_voice(folder, about, gpu)
    if about.kind == "ctc":
        from speechmill.runtimes.ctc import OnnxCTC

        return OnnxCTC(folder, about, gpu)
    from speechmill.runtimes.parakeet.onnx import open_onnx_parakeet

    return open_onnx_parakeet(folder, about, gpu)


def _onnx_can_use(gpu: int) -> bool:
    import onnxruntime

    return "CUDAExecutionProvider" in onnxruntime.get_available_providers()


def _ct2_can_use(gpu: int) -> bool:
    """CTranslate2 would look for cuBLAS only at the first clip, and never in pip's package."""
    import ctranslate2

    if gpu >= ctranslate2.get_cuda_device_count():
        return False
    packaged = [Path(place, "nvidia/cublas/lib", _CUBLAS) for place in sys.path]
    try:
        ctypes.CDLL(str(next(filter(Path.exists, packaged), _CUBLAS)))
    except OSError:
        note(f"CTranslate2 needs {_CUBLAS} to use the GPU: pip install nvidia-cublas-cu12.")
        return False
    return True
