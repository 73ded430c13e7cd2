"""Decodes a model's test sets, on the ranks that it trains on."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np

from speechmill.base.errors import UserError
from speechmill.base.files import read_json
from speechmill.base.paths import CACHE, CLEANED, CORPUS, ROOT, ModelPaths
from speechmill.corpus.rows import Rows
from speechmill.corpus.sampling import evenly
from speechmill.corpus.settings import MAIN_TEST_SET
from speechmill.corpus.store import Corpus, Utterance
from speechmill.corpus.trained import trained_on
from speechmill.evaluation.recognition.assessment import ScoredSet
from speechmill.evaluation.recognition.overlap import Overlap, find_overlap
from speechmill.evaluation.recognition.slices import read_slices
from speechmill.evaluation.recognition.spellings import with_spellings
from speechmill.evaluation.synthesis.prompts import choose_prompts
from speechmill.evaluation.synthesis.roundtrip import round_trip_requests
from speechmill.evaluation.synthesis.samples import fixed_samples
from speechmill.evaluation.synthesis.spoken import ScoredSynthesis
from speechmill.inference.base_model import decode_base
from speechmill.inference.decode import SCRATCH, decode, speak_and_judge
from speechmill.inference.passes import resumable
from speechmill.inference.runner import Runner
from speechmill.modeling.judge import describe_judge, fetch_judge
from speechmill.params.config import Params
from speechmill.text.terms import own_terms
from speechmill.text.writing.accepted import lists_spellings
from speechmill.text.writing.rules import USUAL, Rules


@contextmanager
def decode_test_sets(params: Params, name: str) -> Iterator[dict[str, ScoredSet]]:
    """By test set. Their audio can be read until the block ends."""
    model, corpus = params.models[name], Corpus.open(CORPUS, root=ROOT, cache=CACHE)
    runner, settings = Runner(ModelPaths(name).export, model), model.evaluate
    test = Rows(corpus, evenly(corpus.rows("test"), settings.max_samples))
    with resumable(SCRATCH / f"evaluate-{name}") as scratch, ExitStack() as opened:
        where = f"params.yaml, models.{name}.evaluate.slices"
        if settings.asr and settings.slices:
            raise UserError(f"{where}: only speech recognition is scored by slice.")
        if settings.asr:
            test, trained = without_trained(runner.folder, test, _place(MAIN_TEST_SET))
            prompts = choose_prompts(settings.prompts, test, corpus.languages)
            prompts = [prompts[at] for at in fixed_samples(len(prompts), settings.max_samples)]
            spoken = score_speech(runner, prompts, test, scratch, params.scoring)
            spoken.trained_ids = trained
            yield {MAIN_TEST_SET: spoken}
            return
        sets, sources = {MAIN_TEST_SET: test}, {MAIN_TEST_SET: (params.corpus, CLEANED)}
        for key in params.corpus.test_sets:
            from speechmill.corpus.extra_sets import open_test_rows  # Polars is slow to import.
            from speechmill.corpus.opening import cleaned_folder

            rules, place = params.corpus.for_test_set(key), _place(key)
            extra = open_test_rows(rules, place, ROOT, scratch, settings.max_samples)
            sets[key] = opened.enter_context(extra)
            sources[key] = rules, cleaned_folder(place, scratch)
        overlaps, trained_ids, slices = _find_overlaps(corpus, sets), {}, {}
        for key, (rules, cleaned) in sources.items():
            copies = overlaps[key].copies
            sets[key], trained_ids[key] = without_trained(
                runner.folder, sets[key], _place(key), copies
            )
            needed_by = where if key == MAIN_TEST_SET else None
            slices[key] = read_slices(rules, ROOT, cleaned, sets[key], settings.slices, needed_by)
        references = {
            key: with_spellings(
                rules, ROOT, cleaned, sets[key], params.scoring.spellings, required=False
            )
            for key, (rules, cleaned) in sources.items()
        }
        if params.scoring.spellings and not any(
            lists_spellings(u.transcript) for rows in references.values() for u in rows
        ):
            raise UserError(
                "params.yaml, scoring.spellings: no test row has a value in the column "
                f'"{params.scoring.spellings}". Name another, or remove the key.'
            )
        hypotheses = decode(runner, sets, scratch / "decoded")
        terms = own_terms(runner.folder)
        scored = {
            key: ScoredSet(rows, hypotheses[key], slices[key], params.scoring, terms)
            for key, rows in references.items()
        }
        readable = {key: scored[key].utterances for key in sets}
        bases = opened.enter_context(decode_base(runner.entry, readable, scratch))
        for key, one in scored.items():
            one.overlap = overlaps[key]
            one.base, one.trained_ids = bases.get(key), trained_ids[key]
        yield scored


def without_trained(
    model: Path, rows: Rows, where: str, copies: Collection[int] = ()
) -> tuple[Rows, list[str]]:
    """The rows that may be scored, and the ids of those whose audio the model was trained on.

    `copies` are rows that are known to be training audio in another format.
    """
    trained = trained_on(model, rows) | np.isin(rows.numbers, [*copies])
    ids = [utterance.sample_id for utterance in Rows(rows.corpus, rows.numbers[trained])]
    if ids and trained.all():
        raise UserError(
            f"{where}: the model was trained on the audio of all {len(ids):,} rows, such as "
            f"{ids[0]!r}, so none can be scored. Score it on other audio; see "
            "docs/reference/splits.md."
        )
    return Rows(rows.corpus, rows.numbers[~trained]), ids


def _place(key: str) -> str:
    return "The test split" if key == MAIN_TEST_SET else f"corpus.test_sets.{key}"


def _find_overlaps(corpus: Corpus, sets: Mapping[str, Rows]) -> dict[str, Overlap]:
    # `index` has compared the audio of the corpus's own splits, and names only a few copies.
    own_copies = read_json(CORPUS / "report.json")["overlap"].get("recordings", {}).get("shared")
    return find_overlap(corpus, sets, [key for key in sets if key != MAIN_TEST_SET or own_copies])


def score_speech(
    runner: Runner, prompts: Sequence[Utterance], real: Rows, scratch: Path, rules: Rules = USUAL
) -> ScoredSynthesis:
    """Of a text-to-speech model, which leaves its audio under `scratch`."""
    settings = runner.entry.evaluate
    fetch_judge(settings)
    requests = round_trip_requests(prompts, real, withhold_text=settings.withhold_text)
    (kept := scratch / "speech").mkdir(exist_ok=True)
    hypotheses = speak_and_judge(runner, requests, scratch / "decoded", kept)
    return ScoredSynthesis(requests, hypotheses, describe_judge(settings), kept, real.corpus, rules)
