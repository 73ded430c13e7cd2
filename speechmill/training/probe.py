"""`batch: auto`: the largest micro-batch that fits, for each shape of audio and tokens."""

import math
from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import product
from pathlib import Path

import numpy as np
import torch

from speechmill.base.errors import UserError
from speechmill.base.files import read_json
from speechmill.base.progress import note, progress
from speechmill.batching.caps import Caps, ProbedSizes
from speechmill.batching.loader import Batch, Example
from speechmill.batching.settings import BatchSettings
from speechmill.corpus.store import Utterance
from speechmill.modeling.recipe import Recipe, load_recipe
from speechmill.params.entry import ModelSettings
from speechmill.text.tokenizers import Measure, load_tokenizer
from speechmill.training.memory import Passes, budget, held_beside
from speechmill.training.model import build_model
from speechmill.training.state import State
from speechmill.training.world import World, choose_device

_RATIO = 2**0.25  # Between neighbouring edges of the table.
_STRIDE = 6  # Edges between the shapes that are run.
_SHORTEST_S, _FEWEST_TOKENS = 0.5, 16
MOST_UTTERANCES = 4096
_MOST_TOKENS_PER_CHARACTER = 4  # Spelt in bytes.
_NEAR_ENOUGH = 0.03
_WAYS_OUT = (
    "Raise batch.memory_gb or use a larger device, turn on train.activation_checkpointing, or "
    "train less with train.lora or frozen train.groups."
)


def probe(
    settings: ModelSettings, tokenizer: Path, *, max_duration_s: float, max_chars_per_second: float
) -> ProbedSizes:
    """Covers every utterance within the two limits of the corpus that the caps allow."""
    device, measure = _device(settings), Measure.load(tokenizer)
    allowed = budget(device, settings.batch.memory_gb)
    # Compiling would take longer than the probe, and only lowers the need for memory.
    alone = settings.train.model_copy(
        update={"strategy": "ddp", "ema_decay": None, "compile": False}
    )
    recipe = load_recipe(settings.running_frozen().model_copy(update={"train": alone}), tokenizer)
    too_small = UserError(
        f"batch.auto: not even one short clip can be trained on in {allowed / 1e9:.3g} GB of "
        f"{device.type} memory. {_WAYS_OUT}"
    )
    try:
        state = State(recipe, build_model(recipe), World(device=device))
        passes = Passes(state)
    except torch.OutOfMemoryError:
        raise too_small from None
    # No more than is allowed, so that every batch size has been run.
    room = allowed - max(held_beside(state, settings.train), 0)
    make_batch = _StandIns(recipe, tokenizer)
    durations_s, tokens = _edges(settings.batch, measure, max_duration_s, max_chars_per_second)

    with progress("Probing batch sizes, shape", None) as advance:

        def largest(duration_s: float, length: int) -> int:
            advance(1)
            return largest_size(
                lambda size: passes.peak(make_batch(duration_s, length, size)),
                idle=passes.idle,
                room=room,
                most=_worth_trying(settings.batch, duration_s, length),
            )

        table = tabulate(largest, durations_s, tokens)
    if not table.sizes[0][0]:
        raise too_small
    note(
        f"Of {allowed / 1e9:.3g} GB on {device.type}, weights, gradients and optimiser take "
        f"{(allowed - room + passes.idle) / 1e9:.3g} GB, and a micro-batch may take the rest."
    )
    return table


def _device(settings: ModelSettings) -> torch.device:
    train = settings.train
    wants_gpu = train.device == "cuda" or (train.device == "auto" and train.nodes > 1)
    if wants_gpu and not torch.cuda.device_count():
        raise UserError(
            "batch.auto: this machine has no GPU that PyTorch can use, and the probe must run on "
            "a GPU of the kind that trains. Run `dvc repro probe` on one, or set batch.auto to "
            "false and give batch.max_seconds. To train on CPUs, set train.device to cpu."
        )
    return choose_device(train)


def _edges(
    batch: BatchSettings, measure: Measure, max_duration_s: float, max_chars_per_second: float
) -> tuple[list[float], list[int]]:
    limits_s = (max_duration_s, batch.max_seconds, batch.max_duration_s, measure.max_duration_s)
    longest_s = min(filter(None, limits_s))
    text = _MOST_TOKENS_PER_CHARACTER * max_chars_per_second * longest_s
    most = math.ceil(text) + 1 + measure.extra_tokens
    most += math.ceil(longest_s * measure.tokens_per_second)
    most = min(filter(None, (most, measure.max_sequence, batch.max_sequence, batch.max_tokens)))
    if measure.tokens_per_second:
        longest_s = min(longest_s, max(most - measure.extra_tokens, 1) / measure.tokens_per_second)

    def below(first: float, last: float) -> np.ndarray:
        return first * _RATIO ** np.arange(math.floor(math.log(last / first, _RATIO) + 0.5))

    durations_s = below(_SHORTEST_S, longest_s).round(2).tolist()
    tokens = below(_FEWEST_TOKENS, most).round().astype(int).tolist()
    return [*durations_s, longest_s], [*tokens, most]


def _worth_trying(batch: BatchSettings, duration_s: float, tokens: int) -> int:
    """The largest size to probe: just above what the caps allow for a cell's smallest shape."""
    ceiling = ProbedSizes(
        durations_s=(duration_s,), tokens=(tokens,), sizes=((MOST_UTTERANCES - 1,),)
    )
    smallest = np.array([duration_s / _RATIO]), np.array([int(tokens / _RATIO)])
    # A cell may hold clips on both sides of the lower limit.
    caps = Caps(batch.model_copy(update={"min_duration_s": None}), ceiling)
    return 1 + int(caps.capacity(*smallest)[0])


class _StandIns:
    """Batches of noise and filler text, collated by the recipe."""

    def __init__(self, recipe: Recipe, tokenizer: Path) -> None:
        self._recipe, self._measure = recipe, Measure.load(tokenizer)
        self._tokenizer = load_tokenizer(tokenizer)
        self._language = next(iter(read_json(tokenizer / "report.json")["languages"]))

    def __call__(self, duration_s: float, length: int, size: int) -> Batch:
        heard = math.ceil(duration_s * self._measure.tokens_per_second)
        text = max(length - self._measure.extra_tokens - heard, 1)
        examples = [self._example(duration_s, text)] * size
        if size > 1:  # With no padding at all, a model may leave out its masks.
            examples[-1] = self._example(0.9 * duration_s, max(text - 1, 1))
        return self._recipe.collate(examples, np.random.default_rng(0))

    def _example(self, duration_s: float, tokens: int) -> Example:
        samples = math.ceil(duration_s * self._recipe.sample_rate)
        audio = 0.1 * np.random.default_rng(0).standard_normal(samples, np.float32)
        if self._recipe.settings.features.precompute:
            audio = self._recipe.features(audio)
        filler = "a " * tokens

        def count(end: int) -> int:
            return len(self._tokenizer.encode(filler[:end], add_special_tokens=False))

        text = filler[: max(bisect_right(range(len(filler)), tokens, key=count) - 1, 1)]
        return Example(
            Utterance(0, "probe", self._language, text, duration_s, None, Path(), 0, 0, None), audio
        )


@dataclass(frozen=True)
class _Try:
    size: int
    peak: float

    def toward(self, other: "_Try", peak: float) -> float:
        """The size at which the line through both tries reaches `peak`."""
        slope = (other.peak - self.peak) / (other.size - self.size)
        return self.size + (peak - self.peak) / slope if slope > 0 else math.inf


def largest_size(peak_of: Callable[[int], float], *, idle: float, room: float, most: int) -> int:
    """A size of up to `most` that was run within `room`, and is within 5% of the largest.

    Memory is close to linear in the size, so few tries are needed, and most of them are small.
    """
    if idle >= room:
        return 0
    empty = fits = _Try(0, idle)
    fails, aim, size = None, room - (room - idle) * _NEAR_ENOUGH / 2, 1
    while size > fits.size * (1 + _NEAR_ENOUGH):
        earlier, tried = fits, _Try(size, peak_of(size))
        if tried.peak <= room:
            fits = tried
        else:
            fails = tried
        if fails is None:
            # The line from `empty` errs on the safe side, so no try asks for much over twice
            # the room: a CPU would give it.
            guess = min(earlier.toward(fits, aim), 2 * empty.toward(fits, aim), most)
        elif math.isfinite(fails.peak):
            guess = fits.toward(fails, aim)
            # A kink can lie between the two, and the line then falls short.
            guess = guess if tried is fails else max(guess, (fits.size + fails.size) / 2)
        else:
            guess = (fits.size + fails.size) / 2
        limit = fails.size - 1 if fails else most
        size = min(max(int(guess), fits.size + 1), limit)
    return fits.size


def tabulate(
    largest: Callable[[float, int], int], durations_s: Sequence[float], tokens: Sequence[int]
) -> ProbedSizes:
    """Calls `largest` for a few shapes, and interpolates between them.

    An utterance's share of memory, 1 / size, is convex in its duration and in its tokens, so
    interpolating it errs on the safe side. Where some shapes do not fit at all, it probes more.
    """
    sizes = np.zeros((len(durations_s), len(tokens)), dtype=int)
    measured = cache(lambda row, column: largest(durations_s[row], tokens[column]))

    def fill(rows: range, columns: range) -> None:
        if not measured(rows[0], columns[0]):
            return
        longest = max(len(rows), len(columns))
        if longest <= 2:
            for cell in product(rows, columns):
                sizes[cell] = measured(*cell)
        elif longest <= _STRIDE + 1 and measured(rows[-1], columns[-1]):
            corners = [
                [measured(r, c) for c in (columns[0], columns[-1])] for r in (rows[0], rows[-1])
            ]
            with np.errstate(divide="ignore", invalid="ignore"):
                shares = (
                    _weights(durations_s, rows)
                    @ (1 / np.array(corners))
                    @ _weights(tokens, columns).T
                )
                sizes[np.ix_(rows, columns)] = np.nan_to_num(1 / shares + 1e-9)
        elif len(rows) == longest:
            fill(rows[: longest // 2 + 1], columns)
            fill(rows[longest // 2 :], columns)
        else:
            fill(rows, columns[: longest // 2 + 1])
            fill(rows, columns[longest // 2 :])

    fill(range(len(durations_s)), range(len(tokens)))
    # Where audio and text share the sequence, a shorter clip leaves room for more text.
    sizes = np.minimum.accumulate(sizes, axis=0)
    return ProbedSizes(durations_s=tuple(durations_s), tokens=tuple(tokens), sizes=sizes.tolist())


def _weights(edges: Sequence[float], span: range) -> np.ndarray:
    """[len(span), 2]: how much each of the span's two ends counts at each of its edges."""
    spanned = edges[span.start : span.stop]
    way = np.interp(spanned, (spanned[0], spanned[-1]), (0, 1))
    return np.stack([1 - way, way], axis=1)


def format_sizes(fit: ProbedSizes) -> str:
    """The table at a few of its edges."""
    rows, columns = (
        sorted({*range(0, len(edges), _STRIDE), len(edges) - 1})
        for edges in (fit.durations_s, fit.tokens)
    )
    lines = ["Utterances that fit, by seconds (down) and tokens (across):"]
    lines.append(" " * 6 + "".join(f"{fit.tokens[column]:>7}" for column in columns))
    for row in rows:
        sizes = "".join(f"{fit.sizes[row][column]:>7}" for column in columns)
        lines.append(f"{fit.durations_s[row]:>6.1f}{sizes}")
    return "\n".join(lines)
