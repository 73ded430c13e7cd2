"""Which kind of model a folder in transformers' layout holds, without importing transformers."""

from pathlib import Path

from speechmill.base.files import read_json

HEADS = {
    "parakeet_tdt": "ParakeetForTDT",
    "parakeet_rnnt": "ParakeetForRNNT",
    "parakeet_ctc": "ParakeetForCTC",
}


def model_type(place: Path) -> str | None:
    """Of any model in transformers' layout."""
    config = read_json(place / "config.json") if (place / "config.json").is_file() else None
    found = config.get("model_type") if isinstance(config, dict) else None
    return found if isinstance(found, str) else None


def is_parakeet(place: Path) -> bool:
    return model_type(place) in HEADS
