"""Chooses among a video's audio tracks. Corpora read the first, so another is copied out."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from speechmill.audio import containers
from speechmill.audio.clip import AudioError, OpenFile
from speechmill.audio.folders import VIDEO_FILE
from speechmill.audio.formats import probe
from speechmill.base.progress import note
from speechmill.corpus.store import Utterance


def on_track(recording: Utterance, track: str, copy: Path) -> Utterance:
    """The same times of another track, which is written to `copy` as FLAC.

    `track` is its number, from 0, or its language.
    """
    path = recording.audio_path
    try:
        clip = OpenFile(path).clip(recording.audio_offset, recording.audio_size)
        containers.write_track(clip, track, copy)
    except AudioError as error:
        if error.reason != "unsupported_audio":
            raise AudioError(f"{path}: {error}.", error.reason) from None
        if track == "0":  # An MP3 or a FLAC, which has no tracks.
            return recording
        message = f'{path}: has no audio track "{track}". Choose from: 0.'
        raise AudioError(message, "missing_track") from None
    file = OpenFile(copy)
    duration_s = probe(file.clip()).seconds if recording.start_s is None else recording.duration_s
    return replace(
        recording,
        duration_s=duration_s,
        audio_path=copy.absolute(),
        audio_offset=0,
        audio_size=file.size,
        audio_check=None,
        audio_hash=None,
    )


def note_other_tracks(path: Path) -> None:
    """For a video of which no track was chosen."""
    with suppress(AudioError, OSError):  # Reading it will say what is wrong.
        if (
            VIDEO_FILE.search(path.name)
            and len(found := containers.tracks(OpenFile(path).clip())) > 1
        ):
            note(f"{path} has the audio tracks {', '.join(found)}. 0 is used; --track chooses.")
