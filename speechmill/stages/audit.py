"""Score each training transcript against its audio, and drop or relabel the wrong ones."""

from collections.abc import Iterator

from speechmill.base.errors import UserError
from speechmill.base.files import atomic_output, read_json, write_json
from speechmill.base.paths import CACHE, CORPUS, ROOT, ModelPaths
from speechmill.corpus.cleaning.decisions import kept_by_a_person
from speechmill.corpus.rows import Rows
from speechmill.corpus.store import Corpus
from speechmill.curation.audit.actions import decide
from speechmill.curation.audit.command import has_memorised, require_scores
from speechmill.curation.audit.folds import train_folds
from speechmill.curation.audit.review import write_review
from speechmill.curation.audit.summary import REVIEW, ROWS, SUMMARY, describe_audit
from speechmill.curation.audit.task import AuditTask
from speechmill.curation.audit.verdicts import write_audit
from speechmill.inference.passes import Results, run_pass
from speechmill.inference.runner import Runner
from speechmill.modeling.judge import is_untrained
from speechmill.params.config import Params
from speechmill.params.entry import EvaluateSettings
from speechmill.project.inputs import inputs_path
from speechmill.text.tokenizers import load_tokenizer


def run(params: Params, name: str) -> None:
    settings, paths = params.audit[name], ModelPaths(name)
    corpus = Corpus.open(CORPUS, root=ROOT, cache=CACHE)
    if len(corpus.rows("train")) < (settings.folds or 2):
        raise UserError("There are too few training utterances to audit. Check the splits.")
    passes, reviewed = [*_measure(params, name, corpus)], kept_by_a_person(params.corpus, ROOT)
    # A decision on a text that has since changed says nothing of the new one.
    reviewed -= {*read_json(CORPUS / "report.json").get("decisions", {}).get("stale_ids", ())}
    with atomic_output(paths.audit, folder=True) as out:
        summary = write_audit(passes, settings.threshold, out / ROWS)
        require_scores(summary, settings.model or name)
        changes = decide(out / ROWS, settings, load_tokenizer(paths.tokenizer), reviewed)
        summary |= {"dropped": len(changes.dropped), "relabelled": len(changes.relabelled)}
        summary |= {"corpus": corpus.fingerprint, "changes": changes.save(out)}
        write_review(out / ROWS, corpus, out / REVIEW, skip=reviewed)
        write_json(out / SUMMARY, summary)
    print(*describe_audit(summary), f"Listen in {paths.audit / REVIEW}", sep="\n")


def _measure(params: Params, name: str, corpus: Corpus) -> Iterator[Results]:
    """The results stay in the cache, so another threshold or action runs no model."""
    entry, settings, cache = params.models[name], params.audit[name], ModelPaths(name).audit_cache
    if not (model := settings.model):
        inputs = read_json(inputs_path("audit", name))
        for number, (runner, rows) in enumerate(train_folds(name, entry, settings, corpus, inputs)):
            yield run_pass(
                runner, rows, AuditTask(rules=params.scoring), cache / f"measures-{number}"
            )
        return
    if is_untrained(model):
        first = f"dvc repro train@{ROOT.joinpath(model).name}"
        raise UserError(f"audit.{name}.model: {model} has not been trained yet. Run `{first}`.")
    batches = EvaluateSettings(batch_seconds=entry.evaluate.batch_seconds)
    runner = Runner.open(model, evaluate=batches, train=entry.train)
    runner.model.require_recogniser()
    task = AuditTask(has_memorised(runner, corpus, cache / "probe"), params.scoring)
    yield run_pass(runner, Rows(corpus, corpus.rows("train")), task, cache / "measures-0")
