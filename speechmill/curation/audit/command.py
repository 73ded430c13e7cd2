"""`speechmill audit`: finds the wrong transcripts of any source, in or out of a project."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from speechmill.base.errors import UserError
from speechmill.base.files import remove, replace_files, require_free, write_json
from speechmill.base.progress import note
from speechmill.corpus.opening import open_source
from speechmill.corpus.rows import Rows
from speechmill.corpus.sampling import evenly
from speechmill.corpus.settings import CorpusSettings
from speechmill.corpus.store import Corpus
from speechmill.curation.audit.review import write_review
from speechmill.curation.audit.summary import REVIEW, ROWS, SUMMARY
from speechmill.curation.audit.task import AuditTask
from speechmill.curation.audit.verdicts import write_audit
from speechmill.inference.passes import resumable, run_pass
from speechmill.inference.runner import Runner
from speechmill.params.auditing import THRESHOLD
from speechmill.params.scoring import scoring_rules

_SCRATCH = ".speechmill-auditing"
_FILES = (ROWS, REVIEW, SUMMARY)  # The first marks the others as ours.
_PROBED_ROWS, _MEMORISED_CER = 200, 0.1


def audit_source(
    runner: Runner,
    settings: CorpusSettings,
    out: Path,
    *,
    threshold: float = THRESHOLD,
    disturb: bool | None = None,
) -> dict[str, Any]:
    """Returns the summary. An earlier audit in `out` is replaced, and no other file."""
    runner.model.require_recogniser()
    require_free(out, "audit", _FILES, _earlier_files(out))
    settings, where = settings.as_given(), settings.sources[0].path
    with (
        resumable(out / _SCRATCH) as scratch,
        open_source(settings, where, Path.cwd(), scratch) as source,
    ):
        corpus = source.corpus
        if disturb is None:
            disturb = has_memorised(runner, corpus, scratch / "probe")
        rows = Rows(corpus, np.arange(len(corpus)))
        results = run_pass(runner, rows, AuditTask(disturb, scoring_rules()), scratch / "measures")
        summary = write_audit(
            [results],
            threshold,
            scratch / ROWS,
            by_split=bool(runner.model.trained_languages),
            rejected=source.folder / "rejected",
        )
        if not summary["scored"]:  # Nothing worth resuming, should the next line refuse.
            remove(scratch / "probe")
            remove(scratch / "measures")
        require_scores(summary, str(runner.folder))
        write_review(scratch / ROWS, corpus, scratch / REVIEW)
        write_json(scratch / SUMMARY, summary)
        replace_files(scratch, out, "audit", _FILES, _earlier_files(out))
    return summary


def require_scores(summary: dict[str, Any], model: str) -> None:
    lacking = summary["unscored"].get("unknown_language")
    if lacking and not summary["scored"]:
        raise UserError(
            f"{model} cannot write these transcripts ({', '.join(summary['languages'])}): "
            "it lacks their language or script. Check the rows' language, or name another model."
        )


def has_memorised(runner: Runner, corpus: Corpus, folder: Path) -> bool:
    """Whether an export repeats the training rows so well that it may have learnt wrong ones."""
    if not runner.model.trained_languages or not len(training := corpus.rows("train")):
        return False
    results = run_pass(runner, Rows(corpus, evenly(training, _PROBED_ROWS)), AuditTask(), folder)
    rates = results.window(0)["cer"].drop_null().to_numpy()
    if knows := bool(len(rates) and np.median(rates) < _MEMORISED_CER):
        note("The model may know these rows by heart, so it scores a disturbed copy of each clip.")
    return knows


def _earlier_files(out: Path) -> tuple[str, ...]:
    with suppress(OSError, pa.ArrowException):
        if (pq.read_schema(out / ROWS).metadata or {}).get(b"speechmill") == b"audit":
            return _FILES
    return ()
