"""The model as the four graphs that `speechmill.runtimes.voice` calls, for one sentence at a time.

`speechmill convert` writes the same modules as ONNX files.
"""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .alignment import PARTS
from .model import AlignedFlow, Frames, with_edges
from .sound import Sound
from .source_filter import SourceFilter
from .vocos import Vocos

_EDGE_S = 0.15  # The most quiet before and after a sentence, however long the recordings had.
_LONGEST_SYMBOL_S = 2.0


def _length(items: Tensor) -> Tensor:
    return torch.full((1,), items.shape[0], device=items.device)


class _Text(nn.Module):
    def __init__(self, flow: AlignedFlow, frame_rate: float) -> None:
        super().__init__()
        self.flow, self._frame_rate = flow, frame_rate

    def forward(
        self, symbols: Tensor, language: Tensor, speaker: Tensor, tokens: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Each part's state, and its length in frames."""
        most = torch.full_like(symbols, _LONGEST_SYMBOL_S, dtype=torch.float32)
        most = F.pad(most, (1, 1), value=_EDGE_S) * self._frame_rate / PARTS
        symbols = with_edges(symbols)
        least = self.flow.is_sound[symbols].float()
        words = () if tokens is None else (tokens[None], _length(tokens))
        text = self.flow.read(symbols[None], _length(symbols), language, speaker, *words)
        lengths = (text.log_durations.exp() - 1).view(-1, PARTS)
        return text.states[0], lengths.minimum(most[:, None]).maximum(least[:, None]).flatten()


class _Frames(nn.Module):
    def __init__(self, flow: AlignedFlow) -> None:
        super().__init__()
        self.flow = flow

    def forward(
        self, symbol_states: Tensor, durations: Tensor, owners: Tensor, speaker: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        found, _ = self.flow.spread(symbol_states[None], durations[None], owners[None], speaker)
        return found.states[0], found.outline[0], found.pitch[0]


class _Flow(nn.Module):
    def __init__(self, flow: AlignedFlow) -> None:
        super().__init__()
        self.flow = flow

    def forward(
        self,
        mel: Tensor,
        time: Tensor,
        states: Tensor,
        outline: Tensor,
        pitch: Tensor,
        speaker: Tensor,
    ) -> tuple[Tensor, Tensor]:
        """The velocity with the text, and without."""
        given = Frames(*(torch.stack([x, x]) for x in (states, outline, pitch)))
        time, frames, speaker = (x.repeat(2) for x in (time, _length(mel), speaker))
        withheld = torch.arange(2, device=mel.device) > 0
        both = self.flow.velocity(torch.stack([mel, mel]), time, given, frames, speaker, withheld)
        return both[0], both[1]


class _Vocoder(nn.Module):
    def __init__(self, sound: Sound, vocos: Vocos | None) -> None:
        super().__init__()
        self._sound, self.vocoder = sound, vocos or SourceFilter(sound.mel)

    def forward(self, mel: Tensor, pitch: Tensor, noise: Tensor) -> Tensor:
        mel = self._sound.restore(mel)
        if isinstance(self.vocoder, Vocos):
            return self.vocoder.waveform(mel)
        return self.vocoder(mel, pitch, noise)


class Graphs:
    def __init__(self, flow: AlignedFlow, sound: Sound, vocos: Vocos | None) -> None:
        self._device, frame_rate = flow.no_text.device, sound.mel.sample_rate / sound.mel.hop
        self.modules: dict[str, nn.Module] = {
            "text": _Text(flow, frame_rate),
            "frames": _Frames(flow),
            "flow": _Flow(flow),
            "vocoder": _Vocoder(sound, vocos).to(self._device),
        }

    @torch.no_grad()
    def __call__(self, name: str, inputs: dict[str, np.ndarray]) -> list[np.ndarray]:
        tensors = {key: torch.from_numpy(value).to(self._device) for key, value in inputs.items()}
        if name == "vocoder":  # Its phases would not survive a training loop's mixed precision.
            with torch.autocast(self._device.type, enabled=False):
                return [self.modules[name](**tensors).cpu().numpy()]
        return [found.float().cpu().numpy() for found in self.modules[name](**tensors)]
