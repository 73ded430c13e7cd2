"""A server follows the live release, and nothing that happens to the store fails a request."""

import gc
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
from werkzeug import Response

from speechmill.base.errors import UserError
from speechmill.release.publish import publish, rollback
from speechmill.release.store import open_store
from speechmill.runtimes.converted import Converted
from tests.browser import wait_until
from tests.host.servers import export, recording, serving

pytestmark = pytest.mark.slow
CLIP = recording("bad")


def release(store, folder, **more):
    return publish(store, "m", folder, metrics={}, lineage={}, **more).live


@contextmanager
def eight_clients(server):
    """Gives each answer's status, version and text, as they come."""
    answers, stop = [], threading.Event()

    def client():
        while not stop.wait(0.1):
            answer = server.post(CLIP, language="en")
            version = answer.headers["X-Model-Version"]
            answers.append((answer.status_code, version, answer.json().get("text")))

    with ThreadPoolExecutor(8) as pool:
        clients = [pool.submit(client) for _ in range(8)]
        try:
            yield answers
        finally:
            stop.set()
    for one in clients:
        one.result()


def test_publishing_rolling_back_damage_and_an_outage_fail_no_request(tones, s3, tmp_path, capsys):
    store, working = open_store(s3.url, tmp_path), s3.server.app
    first = release(store, export(tmp_path / "a", "a"))
    with (
        serving("m", open_store(s3.url, tmp_path, patient=False)) as server,
        eight_clients(server) as answers,
    ):

        def settles_on(version, stale=False):
            started = time.monotonic()
            state = {"status": "ok", "version": version, "stale": stale}
            wait_until(lambda: server.http.get("/health").json() == state)
            assert time.monotonic() - started < 30 and server.metric("stale") == stale
            seen = len(answers)
            wait_until(lambda: len(answers) > seen + 8 * 2)
            assert answers[-1][1] == version

        settles_on(first)
        settles_on(second := release(store, export(tmp_path / "b", "b")))
        settles_on(rollback(store, "m"))

        def rotting(environ, start_response):
            is_read = environ["REQUEST_METHOD"] == "GET" and environ["PATH_INFO"].endswith("s.json")
            return (Response("rot") if is_read else working)(environ, start_response)

        s3.server.app = rotting
        third = release(store, export(tmp_path / "c", "c"))
        settles_on(first, stale=True)
        s3.server.app = working
        settles_on(third)

        (export(tmp_path / "d") / "weights.json").write_text("passes its checksum, and is no model")
        release(store, tmp_path / "d")
        settles_on(third, stale=True)
        settles_on(rollback(store, "m"))

        s3.server.app = Response("", 503)
        settles_on(third, stale=True)
        s3.server.app = working
        settles_on(fifth := release(store, export(tmp_path / "e", "e")))

    marks = zip((first, second, third, fifth), "abce", strict=True)
    assert {*answers} == {(200, version, f"bad{mark}") for version, mark in marks}
    assert {path.name for path in tmp_path.glob("cache/host/*/0/v*")} == {third, fifth}
    log = capsys.readouterr().err
    assert log.count("fails its checksum") == 1 and "R2 kept failing" in log


def test_a_restart_in_an_outage_serves_the_last_version_but_never_a_damaged_copy(tones, tmp_path):
    store = open_store("releases", tmp_path)
    with pytest.raises(UserError, match='no release of "m"'), serving("m", store):
        pass
    version = release(store, export(tmp_path / "a", "a"))
    with serving("m", store), serving("m", store):
        assert len([*tmp_path.glob(f"cache/host/*/*/{version}")]) == 2

    pointer = tmp_path / "releases/m/latest.json"
    pointer.rename(tmp_path / "latest.json")
    pointer.mkdir()  # Reading it fails, as on a disk that has gone.
    with serving("m", store) as server:
        assert server.post(CLIP).json()["text"] == "bada" and server.host.is_stale
    next(tmp_path.glob("cache/host/*/0/v*/weights.json")).write_text('{"mark": "z"}')
    with pytest.raises(IsADirectoryError), serving("m", store):
        pass
    pointer.rmdir()
    (tmp_path / "latest.json").rename(pointer)
    with serving("m", store) as server:
        assert server.post(CLIP).json()["text"] == "bada"


def test_a_converted_form_is_followed_once_the_release_has_it(tones, tmp_path, capsys):
    def form(mark):
        Converted("onnx", "ctc", "onnxruntime", 30, None, check=check).save(
            folder := export(tmp_path / mark, mark)
        )
        return [folder]

    store, check = open_store("releases", tmp_path), {"clips": 1, "bytes": [1, 1]}
    release(store, export(tmp_path / "a", "a"), converted=form("x"))
    with serving("m", store, "onnx") as server:
        old = weakref.ref(server.host.served.model.network)
        second = release(store, export(tmp_path / "b", "b"))
        wait_until(lambda: server.host.is_stale)
        assert server.post(CLIP).json()["text"] == "badx"
        assert 'has no form "onnx"' in capsys.readouterr().err
        release(store, tmp_path / "b", converted=form("y"))
        wait_until(lambda: server.post(CLIP).json()["version"] == second)
        assert server.post(CLIP).json()["text"] == "bady"
        gc.collect()
        assert old() is None
