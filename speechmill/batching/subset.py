"""`batch.max_hours`: a random draw from a corpus that is too large for the machine."""

from hashlib import blake2b

import numpy as np

from speechmill.corpus.store import Corpus

_SHARES = {"train": 1.0, "dev": 0.1}  # Of the hours.


def beyond_max_hours(corpus: Corpus, max_hours: float | None) -> np.ndarray:
    """Marks the train and dev rows that are not drawn.

    The order is that of the sample ids' hashes, so a larger draw holds a smaller one.
    """
    beyond = np.zeros(len(corpus), bool)
    if not max_hours:
        return beyond
    hashes, durations_s = bytearray(), []
    for block in corpus.scan(["sample_id", "duration_s"]):
        for sample_id in block["sample_id"].to_pylist():
            hashes += blake2b(sample_id.encode(), digest_size=8).digest()
        durations_s.append(block["duration_s"].to_numpy())
    order, duration_s = np.frombuffer(hashes, "<u8"), np.concatenate(durations_s)
    for split, share in _SHARES.items():
        rows = corpus.rows(split)
        rows = rows[np.argsort(order[rows], kind="stable")]
        beyond[rows[1:]] = np.cumsum(duration_s[rows])[1:] > 3600 * max_hours * share
    return beyond
