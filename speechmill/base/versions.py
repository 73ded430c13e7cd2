"""The version of each stage. DVC sees these numbers, and never the library's code.

Raise one when its stage would write something else for the same inputs. That stage then runs again
in every project, and `speechmill status` says why. Say what changed in CHANGELOG.md.
"""

READING_VERSION = 5  # Of `clean` and `index`, which also read the extra test sets.
STAGE_VERSIONS = {
    "label": 1,  # Raising it labels every recording again.
    "clean": READING_VERSION,
    "index": READING_VERSION,
    "pin": 1,
    "tokenizer": 1,
    "lengths": 1,
    "features": 1,
    "probe": 1,
    "audit": 1,
    "bucket": 1,
    "train": 1,
    "evaluate": 2,
    "convert": 1,
    "publish": 1,
}
