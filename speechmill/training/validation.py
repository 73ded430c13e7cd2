"""Dev loss and WER, with the weights that would be exported."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from pathlib import Path
from statistics import fmean

import torch

from speechmill.evaluation.dev import DevHypothesis, DevSet
from speechmill.evaluation.recognition.loops import cut_loop
from speechmill.evaluation.scoring import score
from speechmill.text.writing.rules import USUAL
from speechmill.training.model import reseed
from speechmill.training.precision import keeping_casts
from speechmill.training.state import State


@torch.no_grad()
def validate(
    state: State, dev: DevSet, samples: Path, beat: Callable[[], None]
) -> dict[str, float]:
    sums: Counter[str] = Counter()
    counts: Counter[str] = Counter()
    hypotheses, unreadable = [], 0
    state.model.eval()
    averaged = state.ema.swapped_in() if state.ema else nullcontext()
    with averaged, state.strategy.whole(), keeping_casts(state.model), state.autocast():
        for micro in dev.batches():
            beat()
            unreadable += len(micro.unreadable)
            if micro.utterances:
                reseed(micro.request.seed, dev.device)
                losses = state.model(**micro.batch.to(dev.device))
                sums.update({name: loss.item() for name, loss in losses.items()})
                counts.update(micro.counts)
        for hypothesis in state.recipe.answers(state.model, dev, samples):
            beat()
            hypotheses.append(hypothesis)
    state.model.train()

    shares = state.world.gather((sums, counts, hypotheses, unreadable))
    series = defaultdict(list)
    for hypothesis in (h for share in shares for h in share[2]):
        series[hypothesis.series].append(hypothesis)
    if not series:
        return {}
    weights = state.recipe.loss_weights(state.progress.step)
    losses = {
        name: sum(share[0][name] for share in shares) / max(sum(s[1][name] for s in shares), 1)
        for name in sorted({name for share in shares for name in share[1]})
    }
    return {
        "dev/loss": sum(weights.get(name, 1.0) * loss for name, loss in losses.items()),
        **{f"dev/loss/{name}": loss for name, loss in losses.items()},
        **{
            f"{name}/{key}": value
            for name in series
            for key, value in _scores(series[name], state.progress.normalizer).items()
        },
        "dev/unreadable": sum(share[3] for share in shares),
    }


def _scores(hypotheses: Sequence[DevHypothesis], normalizer: int) -> dict[str, float]:
    # As `evaluation.decoding` treats the test set's hypotheses.
    texts = [
        (h.utterance.transcript, cut_loop(" ".join(h.text.split())), h.utterance.language)
        for h in hypotheses
    ]
    references, heard, languages = zip(*texts, strict=True)
    scores = score(references, heard, languages, USUAL if normalizer > 1 else None)
    figures = sorted({name for h in hypotheses for name in h.figures})
    return {
        "wer": scores["wer"],
        "cer": scores["cer"],
        **{f"wer/{code}": row["wer"] for code, row in scores["languages"].items()},
        **{
            name: fmean(h.figures[name] for h in hypotheses if name in h.figures)
            for name in figures
        },
    }
