import gc
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import settings

# Set on import, before any library reads them; subprocesses inherit them.
os.environ.update(
    AWS_ACCESS_KEY_ID="testing",
    AWS_SECRET_ACCESS_KEY="testing",
    AWS_EC2_METADATA_DISABLED="true",
    DO_NOT_TRACK="true",
    DVC_NO_ANALYTICS="1",
    GIT_AUTHOR_EMAIL="test@example.com",
    GIT_AUTHOR_NAME="Test",
    GIT_COMMITTER_EMAIL="test@example.com",
    GIT_COMMITTER_NAME="Test",
    GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo",
    HF_HUB_DISABLE_TELEMETRY="1",
    MLFLOW_DISABLE_TELEMETRY="true",
    OMP_NUM_THREADS="1",  # Tests run side by side, and results must not depend on the cores.
    PREFECT_SERVER_ANALYTICS_ENABLED="false",
    PATH=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
)
if find_spec("omnivoice"):
    # A fitted codec turns rounding into other tokens, and MKL rounds differently on Intel and AMD.
    os.environ["MKL_CBWR"] = "COMPATIBLE"
for name in list(os.environ):
    if name.startswith("R2_") or name in ("MLFLOW_TRACKING_URI", "PREFECT_API_URL"):
        del os.environ[name]
# Or each of hundreds of processes would compile the library, the recipes and old releases anew.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False
gc.set_threshold(20_000)  # As in Speechmill's own processes.

pytest.register_assert_rewrite("tests.models.contract")
pytest_plugins = ["tests.browser", "tests.projects", "tests.first_release"]

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--accuracy", action="store_true", help="also run the tests of that marker")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    gc.disable()  # What the tests import stays, so there is little to collect.
    try:
        return (yield)
    finally:
        gc.freeze()  # Or each full collection walks through all of it.
        gc.enable()


def pytest_collection_modifyitems(config, items):
    for item in items:
        if _has_shared_fixture(item) and not item.get_closest_marker("xdist_group"):
            item.add_marker(pytest.mark.xdist_group(item.module.__name__))
        store = getattr(item, "callspec", None) and item.callspec.params.get("store")
        if "s3" in item.fixturenames or store == "r2":
            item.add_marker(pytest.mark.s3)
    if not config.getoption("accuracy"):
        for item in (item for item in items if item.get_closest_marker("accuracy")):
            item.add_marker(pytest.mark.skip(reason="trains for minutes; needs --accuracy"))
    if not find_spec("omnivoice"):
        for item in (item for item in items if item.get_closest_marker("omnivoice")):
            item.add_marker(pytest.mark.skip(reason="needs omnivoice; .ci/omnivoice runs it"))


def _has_shared_fixture(item):
    """One of its own file's, which each of xdist's workers would otherwise build for itself."""
    fixtures = item._fixtureinfo.name2fixturedefs.values()
    return any(definitions[-1].scope in ("module", "class") for definitions in fixtures)


@pytest.fixture(scope="session")
def real_data():
    """The folder of real speech and text, which is not part of the repository."""
    folder = os.environ.get("SPEECHMILL_TEST_DATA")
    if not folder:
        pytest.skip("SPEECHMILL_TEST_DATA is not set")
    return Path(folder).resolve()


@pytest.fixture(scope="session")
def run():
    """Runs a command as a user would. `fails=True` expects a clean error: no traceback."""

    def run(*command, cwd=None, env=None, fails=False, timeout=900):
        done = subprocess.run(
            [str(word) for word in command],
            cwd=cwd,
            env={**os.environ, **(env or {})},
            capture_output=True,
            text=True,
            timeout=timeout,
        )
        output = done.stdout + done.stderr
        assert (done.returncode != 0) == fails, output
        assert not (fails and "Traceback" in output), output
        return done

    return run


@pytest.fixture
def s3(monkeypatch):
    """An S3 server on loopback with an empty bucket, and the R2_* variables that reach it.

    Has `url` (for `publish.url`), `bucket`, a boto3 `client`, and the WSGI `server`.
    """

    import boto3
    from moto.server import create_backend_app
    from werkzeug.serving import make_server

    server = make_server("127.0.0.1", 0, create_backend_app("s3"), threaded=True)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    endpoint, bucket = f"http://127.0.0.1:{server.port}", f"bucket-{os.urandom(4).hex()}"
    monkeypatch.setenv("R2_ENDPOINT_URL", endpoint)
    monkeypatch.setenv("R2_ACCESS_KEY_ID", "r2-test-key-id")
    monkeypatch.setenv("R2_SECRET_ACCESS_KEY", "r2-test-secret")
    client = boto3.client("s3", endpoint_url=endpoint, region_name="us-east-1")
    client.create_bucket(Bucket=bucket)
    yield SimpleNamespace(url=f"s3://{bucket}/models", bucket=bucket, client=client, server=server)
    server.shutdown()
    server.server_close()


@pytest.fixture
def webhook():
    """Has the `url`, the `events` that it took, and `statuses` to answer with first."""
    hook = SimpleNamespace(events=[], statuses=[])

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            status = hook.statuses.pop(0) if hook.statuses else 200
            hook.events += [json.loads(body)] if status == 200 else []
            self.send_response(status)
            self.end_headers()

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        hook.url = f"http://127.0.0.1:{server.server_port}/hook-secret"
        yield hook
        server.shutdown()
