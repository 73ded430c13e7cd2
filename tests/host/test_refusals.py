"""Each bad request gets its status, and the next one succeeds."""

import io
import socket
import tempfile
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from fractions import Fraction

import av
import numpy as np
import openai
import psutil
import pytest
from typer.testing import CliRunner

from speechmill.base.errors import UserError
from speechmill.cli.main import app
from speechmill.host.server import bind
from tests.browser import wait_until
from tests.host.servers import SPEECH, TRANSCRIPTIONS, client_of, recording

pytestmark = pytest.mark.slow
CLIP = recording("bad cab")


def refusal(answer):
    error = answer.json()["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    assert "/dev/fd" not in error["message"] and tempfile.gettempdir() not in error["message"]
    return answer.status_code, error["code"], error["param"]


def assert_serves(server, **headers):
    answer = server.http.post(TRANSCRIPTIONS, files={"file": CLIP}, headers=headers)
    assert answer.json()["text"] == "bad cab"
    wait_until(lambda: server.metric("open_requests") == 0)


@contextmanager
def half_sent(server, audio, share=1.0, **fields):
    """A connection that has sent this share of a request."""
    request = server.http.build_request("POST", TRANSCRIPTIONS, files={"file": audio}, data=fields)
    head = [f"POST {TRANSCRIPTIONS} HTTP/1.1", *map(": ".join, request.headers.items()), "", ""]
    body = request.read()
    with socket.create_connection(("127.0.0.1", request.url.port), 60) as connection:
        connection.sendall("\r\n".join(head).encode() + body[: int(share * len(body))])
        yield connection


def test_bad_audio_and_bad_fields_are_refused(start):
    server = start(max_seconds=60, max_mb=1)
    hour_of_silence = recording(np.zeros(3_600_000), "FLAC", 1000)
    wide = recording(np.zeros((1000, 8)), "FLAC", 192_000)
    for audio, fields, expected in [
        (b"not audio" * 99, {}, (400, "unsupported_audio", "file")),
        (b"", {}, (400, "empty_audio", "file")),
        (recording("bad cab", "FLAC")[:2000], {}, (400, "truncated_audio", "file")),
        (hour_of_silence, {}, (413, "audio_too_long", "file")),
        (wide, {}, (413, "file_too_large", "file")),
        (bytes(2**20 + 1), {}, (413, "file_too_large", "file")),
        (CLIP, {"language": "hindii"}, (400, "unsupported_language", "language")),
        (CLIP, {"language": "ta", "stream": "true"}, (400, "unsupported_language", "language")),
        (CLIP, {"response_format": "diarized_json"}, (400, "invalid_value", "response_format")),
        (CLIP, {"response_format": "srt", "stream": "true"}, (400, "invalid_value", "stream")),
        (CLIP, {"temperature": "hot"}, (400, "invalid_value", "temperature")),
    ]:
        assert refusal(server.post(audio, **fields)) == expected
        assert_serves(server)
    post, form = server.http.post, {"Content-Type": "multipart/form-data; boundary=x"}
    assert refusal(post(TRANSCRIPTIONS, json={})) == (400, "missing_required_parameter", "file")
    assert refusal(post(TRANSCRIPTIONS, content=CLIP, headers=form))[0] == 400
    assert refusal(post(SPEECH, json={"input": "a"})) == (400, "model_not_supported", "model")
    assert refusal(post("/v1/audio/translations", files={"file": CLIP}))[0] == 404
    with pytest.raises(openai.BadRequestError, match='did you mean "hi"'):
        server.api.audio.transcriptions.create(model="m", file=CLIP, language="hindii")
    assert_serves(server)


def test_a_small_file_that_lasts_for_years_is_refused_without_being_decoded(start):
    file = io.BytesIO()
    with av.open(file, "w", "matroska") as container:
        stream = container.add_stream("pcm_s16le", 48_000, layout="mono")
        for number in range(20_000):
            packet = av.Packet(bytes(2))
            packet.stream, packet.time_base = stream, Fraction(1)
            packet.pts = packet.dts = 3000 * number
            container.mux(packet)
    server = start(max_seconds=60)
    assert refusal(server.post(file.getvalue())) == (413, "audio_too_long", "file")
    assert_serves(server)


def test_a_huge_upload_is_refused_in_bounded_memory_with_or_without_a_stated_length(start):
    server = start(max_mb=8)
    assert_serves(server)

    def body():
        yield b'--x\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\n'
        yield from [bytes(2**16)] * 1024

    headers = {"Content-Type": "multipart/form-data; boundary=x"}
    tracemalloc.start()
    try:
        answer = server.http.post(TRANSCRIPTIONS, content=body(), headers=headers)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert refusal(answer) == (413, "file_too_large", "file") and peak < 5 * 2**20
    with half_sent(server, bytes(9 * 2**20), share=0) as connection:
        assert connection.recv(99).startswith(b"HTTP/1.1 413")
    assert_serves(server)


def test_past_the_bound_the_answer_is_429_at_once(start):
    server = start(max_requests=2)
    gate = server.host.served.model.network.gate
    gate.clear()
    waiting = [ThreadPoolExecutor(1).submit(server.post, CLIP) for _ in range(2)]
    wait_until(lambda: server.metric("open_requests") == 2)
    with pytest.raises(openai.RateLimitError) as raised:
        server.api.audio.transcriptions.create(model="m", file=CLIP)
    assert raised.value.response.headers["Retry-After"] == "1"
    assert server.http.get("/health").is_success
    gate.set()
    assert [answer.result().json()["text"] for answer in waiting] == ["bad cab"] * 2
    assert_serves(server)


@pytest.mark.parametrize("stream", ["false", "true"])
def test_a_client_that_hangs_up_is_dropped_and_its_audio_is_gone(start, stream, capsys):
    server, long = start(batch_seconds=30), recording("a quick brown fox    " * 60)
    network, process = server.host.served.model.network, psutil.Process()
    assert_serves(server)
    files = process.num_fds()
    with half_sent(server, long, share=0.5):
        wait_until(lambda: server.metric("open_requests") == 1)
    wait_until(lambda: server.metric("open_requests") == 0)

    network.gate.clear()
    arrivals, batches = network.arrivals, server.metric("batch_size_count")
    with half_sent(server, long, stream=stream):
        wait_until(lambda: network.arrivals > arrivals)
    wait_until(lambda: server.metric("requests_total", route=TRANSCRIPTIONS, status="499") == 2)
    network.gate.set()
    assert_serves(server)
    assert server.metric("batch_size_count") == batches + 2  # The one under way, and the next's.
    wait_until(lambda: process.num_fds() <= files)
    assert "failed" not in capsys.readouterr().err


def test_an_upload_that_stalls_gives_up_its_place(start):
    server = start(stall_s=0.2)
    with half_sent(server, CLIP, share=0.5) as connection:
        assert connection.recv(99).startswith(b"HTTP/1.1 408")
    wait_until(lambda: server.metric("open_requests") == 0)


def test_a_key_is_required_and_never_logged(start, capsys):
    server = start(key="open-sesame")
    with client_of(server.url, "open-sesam") as wrong, pytest.raises(openai.AuthenticationError):
        wrong.audio.transcriptions.create(model="m", file=CLIP)
    for path in ("/v1/models", "/metrics", "/open-sesame?key=open-sesame"):
        assert refusal(server.http.get(path)) == (401, "invalid_api_key", None)
    assert (
        server.http.get("/v1/models", headers={b"Authorization": b"Bearer \xff"}).status_code == 401
    )
    assert server.http.get("/health").is_success and server.http.get("/").is_success
    assert_serves(server, Authorization="Bearer open-sesame", Host="speech.example")
    assert server.api.audio.transcriptions.create(model="m", file=CLIP).text == "bad cab"
    log = "".join(capsys.readouterr()) + repr(server.host.settings)
    assert f"{TRANSCRIPTIONS} 401" in log and "sesam" not in log and "bad cab" not in log


def test_without_a_key_no_other_page_or_name_is_answered(start):
    server = start()
    for headers in (
        {"Origin": "https://page.example"},
        {"Origin": "null"},
        {"Origin": "http://127.0.0.1:1"},
        {"Host": "page.example", "Origin": "http://page.example"},
        {"Host": "127.0.0.1.page.example"},
    ):
        answer = server.http.post(TRANSCRIPTIONS, files={"file": CLIP}, headers=headers)
        assert refusal(answer) == (403, "forbidden_origin", None)
    assert_serves(server, Origin=server.url)
    assert_serves(server, Host="localhost:9")
    assert_serves(server, Host="[::1]:9")


def test_another_address_needs_a_key_and_a_busy_port_is_named(tones, monkeypatch):
    with bind("127.0.0.1", 0, "") as taken:
        taken.listen()
        with pytest.raises(UserError, match="Choose another --port"):
            bind("127.0.0.1", taken.getsockname()[1], "")
    monkeypatch.delenv("SPEECHMILL_HOST_KEY", raising=False)
    monkeypatch.setattr("speechmill.host.server.socket", None)  # It may not come to a socket.
    for address in ("0.0.0.0", "::", ""):
        done = CliRunner().invoke(app, ["host", "model", "--address", address])
        assert "needs a key. Set SPEECHMILL_HOST_KEY" in str(done.exception)
