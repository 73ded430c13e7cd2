"""A release's card, as huggingface_hub's own parser reads it."""

from contextlib import chdir

import pytest
from huggingface_hub import ModelCard

from speechmill.base.errors import UserError
from speechmill.base.settings import parse_settings
from speechmill.params.config import load_params
from speechmill.params.publishing import PublishSettings
from speechmill.release.publish import publish
from speechmill.release.pull import pull
from speechmill.release.store import open_store
from speechmill.reporting.lineage import describe_lineage

RATES = {"wer": 0.125, "cer": 1e-05}
METRICS = RATES | {
    "languages": {"hi": {"wer": 0.2, "cer": 0.1}, "no": {"wer": 0, "cer": None}},
    "test_sets": {"calls": {"wer": 0.5, "cer": 0.25}},
}


@pytest.fixture
def release(tmp_path, make_export):
    store = open_store("releases", tmp_path)

    def release(metrics=METRICS, **lineage):
        return publish(store, "m", make_export(), metrics=metrics, lineage=lineage)

    def card(out="out"):
        pull(store, "m", tmp_path / out)
        return ModelCard.load(tmp_path / out / "README.md").data

    release.card = card
    return release


def test_the_hub_reads_the_licence_the_base_model_the_languages_and_the_scores(release):
    release(languages=["hi", "no", "hi-Latn"], license="mit", base_model="openai/whisper-tiny")
    data = release.card()
    assert (data.license, data.base_model) == ("mit", "openai/whisper-tiny")
    assert (data.language, data.pipeline_tag) == (["hi", "no"], "automatic-speech-recognition")
    assert {(r.dataset_config, r.metric_type): r.metric_value for r in data.eval_results} == {
        ("Own test split, all", "wer"): 12.5,
        ("Own test split, all", "cer"): 0,
        ("Own test split, hi", "wer"): 20,
        ("Own test split, hi", "cer"): 10,
        ("Own test split, no", "wer"): 0,
        ("calls, all", "wer"): 50,
        ("calls, all", "cer"): 25,
    }


def test_no_licence_is_guessed_and_a_voice_has_round_trip_scores(release):
    release(RATES | {"judge": {"name": "j", "fingerprint": "0"}, "floor": RATES})
    data = release.card()
    assert (data.license, data.base_model, data.pipeline_tag) == (None, None, "text-to-speech")
    assert data.eval_results[0].metric_name == "Round-trip WER (%)"


def test_a_licence_stated_later_reaches_the_live_release_and_its_pulled_copies(release, tmp_path):
    version = release().live
    stored = tmp_path / "releases/m" / version / "README.md"
    before = stored.read_bytes()
    assert release.card().license is release.card("edited").license is None
    (tmp_path / "edited/README.md").write_text("mine")

    receipt = release(license="cc-by-4.0")
    assert (receipt.outcome, receipt.live) == ("unchanged", version)
    assert ModelCard.load(stored).data.license == release.card().license == "cc-by-4.0"
    with pytest.raises(UserError, match=r"README\.md exists"):
        release.card("edited")
    stored.write_bytes(before)  # As after a kill between the manifest and the card.
    assert release.card("new").license == "cc-by-4.0"


def test_the_key_changes_no_stage_input_until_it_is_set():
    assert "license" not in PublishSettings().model_dump()
    assert parse_settings(PublishSettings, {"license": {"m": "MIT"}}).license == {"m": "mit"}
    with pytest.raises(UserError, match="the Hub's identifier"):
        parse_settings(PublishSettings, {"license": "Apache License 2.0"})


@pytest.mark.slow
def test_the_lineage_names_only_a_stated_licence_and_a_base_model_on_the_hub(trained, tmp_path):
    project = trained.copy(tmp_path / "project")

    def stated(pretrained):
        with chdir(project.root):
            params = load_params()
            params.models["cohere"] = params.model("cohere").model_copy(update=pretrained)
            lineage = describe_lineage(params, "cohere")
        return lineage.get("license"), lineage.get("base_model")

    assert stated({"pretrained": "data/models"}) == (None, None)
    project.set("publish.license", "mit")
    assert stated({"pretrained": "owner/name@abc123"}) == ("mit", "owner/name")
    project.set("publish.license", {"choere": "mit"})
    with pytest.raises(UserError, match=r'publish.license: .* did you mean "cohere"'):
        stated({})
