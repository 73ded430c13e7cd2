"""`/v1/audio/transcriptions`, through OpenAI's own client."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import openai
import pytest
from openai.types import Model
from openai.types.audio import Transcription, TranscriptionTextDoneEvent, TranscriptionVerbose
from prometheus_client.parser import text_string_to_metric_families
from typer.testing import CliRunner

from speechmill.cli.main import app
from tests.browser import wait_until
from tests.host.servers import recording
from tests.inference.tones import LETTER_S

pytestmark = pytest.mark.slow
LONG = "a quick brown fox jumps over the lazy dog    then five big zebras vex him    " * 8


def offline(audio, kind):
    Path("clip").write_bytes(audio)
    done = CliRunner().invoke(app, ["transcribe", "model", "clip", "--format", kind])
    return done.stdout.removeprefix("clip\t")


@pytest.mark.parametrize("text", ["bad cab", LONG], ids=["short", "long"])
def test_every_format_equals_what_transcribe_writes(start, text):
    create, audio = start().api.audio.transcriptions.create, recording(text, "FLAC")
    asked, written = {"model": "whisper-1", "file": audio}, offline(audio, "tsv")
    assert written.split() == text.split()

    brief = create(**asked)
    assert brief.text == written.rstrip() and (brief.model, brief.version) == ("m", "v0")
    Transcription.model_validate(brief.to_dict())
    assert create(**asked, response_format="text") == written
    for kind in ("srt", "vtt"):
        assert create(**asked, response_format=kind) == offline(audio, kind)

    asked |= {"response_format": "verbose_json", "timestamp_granularities": ["word", "segment"]}
    verbose = TranscriptionVerbose.model_validate(create(**asked).to_dict())
    (expected,) = json.loads(offline(audio, "json"))
    assert (verbose.text, verbose.language) == (expected["text"], "english")
    assert verbose.duration == pytest.approx(LETTER_S * len(text))
    words = [word for segment in expected["segments"] for word in segment["words"]]
    assert [(w.word, w.start, w.end) for w in verbose.words] == [
        (w["text"], w["start_s"], w["end_s"]) for w in words
    ]
    assert [s.text for s in verbose.segments] == [s["text"] for s in expected["segments"]]

    *deltas, done = create(model="m", file=audio, stream=True, include=["logprobs"])
    assert {event.type for event in deltas} == {"transcript.text.delta"}
    assert "".join(event.delta for event in deltas) == done.text == brief.text
    logprobs = TranscriptionTextDoneEvent.model_validate(done.to_dict()).logprobs
    assert [one.token for one in logprobs] == text.split()
    np.testing.assert_allclose(
        np.exp([one.logprob for one in logprobs]), [w["confidence"] for w in words], atol=1e-3
    )


def test_text_arrives_before_the_rest_is_decoded_and_a_late_error_is_an_event(start):
    server = start(batch_seconds=30)
    network, decode = server.host.served.model.network, server.host.worker.decode

    async def once(*args):
        segments = await decode(*args)
        server.host.worker.decode = decode
        network.gate.clear()
        return segments

    server.host.worker.decode = once
    create = server.api.audio.transcriptions.create
    events = create(model="m", file=recording(f"{LONG} boom"), stream=True)
    assert next(events).delta.startswith("a quick brown") and not network.gate.is_set()
    network.gate.set()
    with pytest.raises(openai.APIError, match="The server failed"):
        list(events)


def test_silence_gets_no_text_and_a_named_language_is_used(start):
    create = start(language="Hindi").api.audio.transcriptions.create
    silence, audio = recording(np.zeros(16_000)), recording("bad cab")
    assert [event.text for event in create(model="m", file=silence, stream=True)] == [""]
    assert create(model="m", file=silence, response_format="srt") == ""
    for fields, code in (
        ({}, "hi"),
        ({"language": "en"}, "en"),
        ({"languages": ["hi", "en"]}, "en"),
    ):
        assert [one.code for one in create(model="m", file=audio, **fields).languages] == [code]


def test_waiting_requests_share_a_batch_and_one_that_fails_stops_no_other(start, capsys):
    server, texts = start(), ["bad cab", "big dig", "face", "hedge", "secret boom"]
    network, pool = server.host.served.model.network, ThreadPoolExecutor(6)
    network.gate.clear()
    arrivals = network.arrivals
    first = pool.submit(server.post, recording("a fig"), language="en")
    wait_until(lambda: network.arrivals > arrivals)
    answers = [pool.submit(server.post, recording(text), language="en") for text in texts]
    wait_until(lambda: server.host.worker.thread._work_queue.qsize() == len(texts))
    network.gate.set()

    *good, bad = (answer.result() for answer in (first, *answers))
    assert [answer.json()["text"] for answer in good] == ["a fig", *texts[:-1]]
    assert (bad.status_code, bad.json()["error"]["type"]) == (500, "server_error")
    assert max(network.batches) == len(texts)
    log = capsys.readouterr().err
    assert "RuntimeError" in log and not any(text in log for text in texts)


def test_models_health_and_metrics_name_the_version(start):
    server = start()
    assert server.post(recording("bad cab")).headers["X-Model-Version"] == "v0"
    (model,) = server.api.models.list()
    assert (model.id, model.version, model.languages) == ("m", "v0", ["en", "hi"])
    assert Model.model_validate(server.api.models.retrieve("m").to_dict()).id == "m"
    with pytest.raises(openai.NotFoundError):
        server.api.models.retrieve("other")
    assert server.http.get("/health").json() == {"status": "ok", "version": "v0", "stale": False}
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    found = {(s.name, *s.labels.values()): s.value for f in families for s in f.samples}
    assert found["speechmill_requests_total", "/v1/audio/transcriptions", "200"] == 1
    assert found["speechmill_audio_seconds_total",] == pytest.approx(0.7)
    assert found["speechmill_model_info", "m", "v0"] == 1
