"""Real servers on loopback, in the test's own process, with models that read and say tones."""

import io
import json
import threading
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

import httpx
import numpy as np
import openai
import soundfile

from speechmill.host.following import following
from speechmill.host.served import Host
from speechmill.host.server import bind, make_server, url_of
from speechmill.host.settings import HostSettings
from speechmill.modeling.exports import ExportInfo
from speechmill.modeling.opening import open_model
from tests.inference.tones import RATE, ToneModel, say

TRANSCRIPTIONS, SPEECH = "/v1/audio/transcriptions", "/v1/audio/speech"


class Reader(ToneModel):
    """It waits while `gate` is closed, and fails on the word "boom". `mark` follows each text."""

    languages = ("en", "hi")

    def __init__(self, mark=""):
        super().__init__()
        self.mark, self.gate, self.arrivals = mark, threading.Event(), 0
        self.gate.set()

    def log_probabilities(self, waveforms):
        self.arrivals += 1
        assert self.gate.wait(60)
        return super().log_probabilities(waveforms)

    def decode_frames(self, clips, languages, beams=1):
        texts = super().decode_frames(clips, languages)
        if failing := [text for text in texts if "boom" in text]:
            raise RuntimeError(failing)
        return [text and text + self.mark for text in texts]


class Singer:
    sample_rate, languages, speakers = RATE, ("en", "hi"), ("ada", "bo")

    def __init__(self):
        self.asked = []

    def speak(self, text, language, sampling, voice=None):
        self.asked.append((language, sampling.speaker, sampling.speed))
        return say(text) if text else np.zeros(RATE, np.float32)


def load(stored, device=None):
    """In place of `StoredModel.network`."""
    weights = json.loads((stored.folder / "weights.json").read_text())
    return Singer() if stored.speaks else Reader(weights["mark"])


def export(folder, mark="", recipe="ctc"):
    folder.mkdir(parents=True)
    (folder / "weights.json").write_text(json.dumps({"mark": mark}))
    ExportInfo(recipe, "", "", 0, ["en", "hi"]).save(folder)
    return folder


def recording(text, kind="WAV", rate=RATE):
    file = io.BytesIO()
    soundfile.write(file, say(text, rate) if isinstance(text, str) else text, rate, format=kind)
    return file.getvalue()


@contextmanager
def serving(model, store=None, form="export", **settings):
    """`model` is a folder, or a release's name in `store`."""
    host = Host("m", HostSettings(**settings, poll_s=0.2))
    with ExitStack() as stack:
        listener = stack.enter_context(bind("127.0.0.1", 0, host.settings.key))
        if store:
            stack.enter_context(following(host, store, form))
        else:
            host.serve(open_model(model), "v0")
        server, url = make_server(host), url_of(listener)
        listener.listen()
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        stack.callback(thread.join, 30)
        stack.callback(setattr, server, "should_exit", True)
        http = httpx.Client(base_url=url, timeout=60, trust_env=False, verify=False)
        stack.enter_context(http)

        def post(audio, **fields):
            return http.post(TRANSCRIPTIONS, files={"file": audio}, data=fields)

        def metric(name, **labels):
            return host.metrics.registry.get_sample_value(f"speechmill_{name}", labels)

        client = stack.enter_context(client_of(url, host.settings.key))
        yield SimpleNamespace(host=host, url=url, http=http, post=post, metric=metric, api=client)


def client_of(url, key=""):
    """OpenAI's own. It does not try again, so that a failed request shows."""
    http = openai.DefaultHttpxClient(trust_env=False, verify=False)
    return openai.OpenAI(base_url=f"{url}/v1", api_key=key or "-", max_retries=0, http_client=http)
