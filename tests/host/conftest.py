from contextlib import ExitStack

import pytest

from speechmill.modeling.opening import StoredModel
from tests.host.servers import export, load, serving


@pytest.fixture
def tones(tmp_path, monkeypatch):
    monkeypatch.setattr(StoredModel, "network", load)
    monkeypatch.setattr("speechmill.host.following.user_cache_path", lambda _: tmp_path / "cache")
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def start(tones, tmp_path):
    """Serves the folder `model`, with these settings, until the test ends."""
    with ExitStack() as stack:

        def start(recipe="ctc", **settings):
            folder = export(tmp_path / "model", recipe=recipe)
            return stack.enter_context(serving(folder, **settings))

        yield start
