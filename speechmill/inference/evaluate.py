"""`speechmill evaluate`: scores any model on any source, in or out of a project."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from speechmill.base.errors import UserError
from speechmill.base.files import read_json, remove, replace_files, require_free, write_json
from speechmill.corpus.extra_sets import open_test_rows
from speechmill.corpus.opening import cleaned_folder
from speechmill.corpus.settings import MAIN_TEST_SET, CorpusSettings
from speechmill.evaluation.recognition.assessment import ScoredSet
from speechmill.evaluation.recognition.slices import read_slices
from speechmill.evaluation.recognition.spellings import with_spellings
from speechmill.evaluation.reports.report import write_report
from speechmill.evaluation.reports.results import FINDINGS, result_names, write_results
from speechmill.inference.decode import decode
from speechmill.inference.passes import resumable
from speechmill.inference.runner import Runner
from speechmill.inference.test_sets import score_speech, without_trained
from speechmill.modeling.judge import public_name
from speechmill.params.entry import EvaluateSettings
from speechmill.params.scoring import is_asked_for
from speechmill.text.terms import Terms, joined, own_terms
from speechmill.text.writing.rules import USUAL, Rules

METRICS, REPORT = "metrics.json", "report.html"
_SCRATCH = ".speechmill-evaluating"


def evaluate_source(
    model: str,
    corpus: CorpusSettings,
    out: Path,
    settings: EvaluateSettings,
    recipe: str | None = None,
    processes: int = 1,
    scoring: Rules = USUAL,
    terms: Terms = (),
) -> dict[str, Any]:
    """Returns the scores. An earlier evaluation in `out` is replaced, and no other file.

    One that was killed goes on where it was.
    """
    names = _outputs(spoken=bool(settings.asr))
    require_free(out, "evaluate", names, _earlier_outputs(out))
    runner = Runner.open(model, recipe, evaluate=settings, processes=processes, terms=terms)
    _require_judge_for_speech(model, runner)
    if settings.asr and settings.slices:
        raise UserError("--slice: only speech recognition is scored by slice.")
    info = runner.model.info
    about = {
        "recipe": runner.model.recipe,
        "run": info and info.fingerprint,
        "step": info and info.step,
    }
    rules, where = as_test_set(corpus), corpus.sources[0].path
    with (
        resumable(out / _SCRATCH) as scratch,
        open_test_rows(rules, where, Path.cwd(), scratch, settings.max_samples) as test,
    ):
        rows, trained_ids = without_trained(runner.folder, test, where)
        if settings.asr:
            scored: ScoredSet = score_speech(runner, [*rows], rows, scratch, scoring)
        else:
            cleaned = cleaned_folder(where, scratch)
            slices = read_slices(rules, Path.cwd(), cleaned, rows, settings.slices, "--slice")
            column, required = scoring.spellings, is_asked_for(scoring.spellings)
            references = with_spellings(rules, Path.cwd(), cleaned, rows, column, required=required)
            decoded = decode(runner, {MAIN_TEST_SET: rows}, scratch / "decoded")
            listed = joined(terms, own_terms(runner.folder))
            scored = ScoredSet(references, decoded[MAIN_TEST_SET], slices, scoring, listed)
        scored.trained_ids = trained_ids
        remove(aside := scratch / "results")
        aside.mkdir()
        scores = write_results({MAIN_TEST_SET: scored}, about, aside)
        write_report({public_name(model): aside}, aside / REPORT)
        write_json(aside / METRICS, scores)
        written = [name for name in names if (aside / name).exists()]
        replace_files(aside, out, "evaluate", written, _earlier_outputs(out))
    return scores


def _require_judge_for_speech(model: str, runner: Runner) -> None:
    has_judge = runner.entry.evaluate.asr
    if runner.model.speaks and not has_judge:
        raise UserError(f"{model} is text to speech. Name a model to transcribe it with --asr.")
    if has_judge and not runner.model.speaks:
        raise UserError(f"--asr is only for text to speech, and {model} is speech recognition.")


def as_test_set(corpus: CorpusSettings) -> CorpusSettings:
    named = corpus.model_copy(update={"test_sets": {"source": corpus.sources[0]}})
    keys = corpus.model_fields_set & {"max_duration_s", "filter", "decisions"}
    asked = {key: getattr(corpus, key) for key in keys}
    return named.for_test_set("source").model_copy(update=asked)


def _outputs(*, spoken: bool) -> list[str]:
    """The findings come first, since they mark the rest as ours. The metrics mark it as whole."""
    return [*result_names(spoken=spoken), REPORT, METRICS]


def _earlier_outputs(out: Path) -> list[str]:
    with suppress(OSError, UserError, LookupError, TypeError):  # No findings, or not ours.
        return _outputs(spoken="samples" in read_json(out / FINDINGS)["test_sets"][MAIN_TEST_SET])
    return []
