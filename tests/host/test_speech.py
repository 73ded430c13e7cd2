"""`/v1/audio/speech`, through OpenAI's own client."""

import json
from base64 import b64decode
from pathlib import Path

import numpy as np
import openai
import pytest
import soxr

import speechmill
from speechmill.audio.reader import read_file
from tests.host.servers import SPEECH, recording
from tests.inference.tones import RATE, ToneModel

pytestmark = pytest.mark.slow
TEXT = "A bad cab. The big dig."


def test_every_format_holds_the_text_and_the_lossless_ones_equal_speak(start, capsys):
    create, spoken = start("diffusion").api.audio.speech.create, speechmill.load("model")
    expected = spoken.speak(TEXT, "en").waveform
    for kind in ("mp3", "opus", "aac", "flac", "wav", "pcm"):
        data = create(model="tts-1", voice="alloy", input=TEXT, response_format=kind).content
        if kind == "pcm":
            waveform = soxr.resample(np.frombuffer(data, "<i2") / 2**15, 24_000, RATE)
        else:
            Path("said").write_bytes(data)
            waveform = read_file("said", RATE)
        assert ToneModel().transcribe([waveform], ["en"]) == ["a bad cab the big dig"], kind
        assert len(waveform) == pytest.approx(len(expected), abs=0.15 * RATE)
        if kind in ("flac", "wav"):
            np.testing.assert_allclose(waveform, expected, atol=1e-4)
    assert "cab" not in capsys.readouterr().err


def test_events_carry_the_same_audio(start):
    server = start("diffusion")
    asked = {"model": "m", "voice": "ada", "input": TEXT, "response_format": "pcm"}
    streamed = server.api.audio.speech.with_streaming_response
    with streamed.create(**asked, stream_format="sse") as answer:
        *deltas, done = (json.loads(line[6:]) for line in answer.iter_lines() if line)
    assert {event["type"] for event in deltas} == {"speech.audio.delta"} and len(deltas) > 1
    assert done["type"] == "speech.audio.done" and answer.headers["X-Model-Version"] == "v0"
    audio = b"".join(b64decode(event["audio"]) for event in deltas)
    assert audio == server.api.audio.speech.create(**asked).content


def test_the_voice_the_speed_and_the_language_reach_the_model(start):
    server = start("diffusion")
    create, asked = server.api.audio.speech.create, server.host.served.model.asked
    create(model="m", voice={"id": "bo"}, input="एक दो", speed=1.5)
    create(model="m", voice="nova", input="one", extra_body={"language": "Hindi"})
    assert asked[-2:] == [("hi", "bo", 1.5), ("hi", None, 1.0)]
    for fields, param in (
        ({"voice": "eve"}, "voice"),
        ({"input": " ... "}, "input"),
        ({"input": "a" * 4097}, "input"),
        ({"input": "ஒன்று"}, "language"),
        ({"speed": 9}, "speed"),
        ({"extra_body": {"language": "ta"}}, "language"),
    ):
        with pytest.raises(openai.BadRequestError) as raised:
            create(**{"model": "m", "voice": "ada", "input": "one"} | fields)
        assert raised.value.param == param
    assert server.http.post(SPEECH, content=b"{").status_code == 400
    assert server.http.post(SPEECH, json={"input": "a" * 10**5}).status_code == 413
    assert server.post(recording("a")).json()["error"]["code"] == "model_not_supported"
