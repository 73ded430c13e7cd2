"""A CTC model in ONNX Runtime, with its export's language model if it had one."""

from collections.abc import Sequence
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from speechmill.base.errors import UserError
from speechmill.evaluation.transcriber import CtcTranscriber
from speechmill.runtimes.converted import Converted, open_session, read_tokens
from speechmill.runtimes.ctc_decoding import BLANK, SPACE, Search, TextDecoder
from speechmill.text.terms import Terms

_FEWEST_SAMPLES = 400


class OnnxCTC(CtcTranscriber):
    takes_terms = True

    def __init__(self, folder: Path, about: Converted, gpu: int | None) -> None:
        self._folder, self._about = folder, about
        self._session = open_session(folder / "model.onnx", gpu)
        self.sample_rate, self.window_s = about.sample_rate, about.window_s
        self.languages = about.languages and [*about.languages]
        self.vocabulary = [{"<blk>": BLANK, "▁": SPACE}.get(t, t) for t in read_tokens(folder)]
        self.blank = self.vocabulary.index(BLANK)
        self.frames_per_second: float = about.settings["frames_per_second"]
        self._decode, self._search = TextDecoder(folder, self.vocabulary), Search()
        if saved := about.settings["search"]:
            if not find_spec("flashlight"):
                raise UserError(f"{folder} has a language model: pip install flashlight-text.")
            beams, weight = saved["options"]["beam_size"], saved["options"]["lm_weight"]
            self._search = Search(beams, weight, saved["blank_penalty"])

    def log_probabilities(self, waveforms: Sequence[np.ndarray]) -> list[np.ndarray]:
        """One clip at a time, which spends nothing on padding."""
        clips = (np.pad(wave, (0, max(_FEWEST_SAMPLES - len(wave), 0))) for wave in waveforms)
        inputs = ({"waveform": clip[None].astype(np.float32)} for clip in clips)
        return [self._session.run(None, clip)[0][0] for clip in inputs]

    def decode_frames(
        self,
        clips: Sequence[np.ndarray],
        languages: Sequence[str],
        beams: int = 1,
        terms: Terms = (),
    ) -> list[str]:
        self._about.names_of(languages, self._folder)
        search = replace(self._search, beams=max(beams, self._search.beams))
        return [self._decode(frames, search, terms) for frames in clips]
