"""Runs a comparison, and writes its folder."""

from collections.abc import Iterator, Sequence
from contextlib import chdir, contextmanager, suppress
from pathlib import Path

from speechmill.base.errors import UserError
from speechmill.base.files import read_json, replace_files, require_free, write_json
from speechmill.base.markup import as_cell
from speechmill.base.paths import CACHE, CLEANED, CORPUS, ROOT, nearest_root
from speechmill.comparing.candidates import find_candidates
from speechmill.comparing.page import write_comparison
from speechmill.comparing.ranking import Ranking, rank
from speechmill.comparing.transcripts import transcribe_all
from speechmill.corpus.extra_sets import open_test_rows
from speechmill.corpus.opening import cleaned_folder
from speechmill.corpus.rows import Rows
from speechmill.corpus.sampling import evenly
from speechmill.corpus.settings import CorpusSettings
from speechmill.corpus.store import Corpus, Utterance
from speechmill.evaluation.recognition.slices import Groups, read_slices
from speechmill.evaluation.recognition.spellings import with_spellings
from speechmill.inference.evaluate import as_test_set
from speechmill.inference.passes import resumable
from speechmill.params.config import load_params
from speechmill.params.entry import EvaluateSettings
from speechmill.params.scoring import is_asked_for
from speechmill.text.terms import Terms
from speechmill.text.writing.rules import Rules

RANKING, PAGE, TEXTS = "ranking.json", "compare.html", "texts.tsv"
_FILES = (RANKING, TEXTS, PAGE)  # The first marks the others as ours.
_FORMAT_VERSION = 1
_SCRATCH = ".speechmill-comparing"


def compare_models(
    names: Sequence[str],
    source: CorpusSettings | None,
    out: Path,
    settings: EvaluateSettings,
    rules: Rules,
    processes: int = 1,
    terms: Terms = (),
) -> Ranking:
    """Without a `source`, on the project's test split. Only an earlier comparison is replaced."""
    root, out = nearest_root(), out.absolute()
    if not (source or root):
        raise UserError("Outside a project, name the audio to compare on with --on SOURCE.")
    require_free(out, "compare", _FILES, _earlier_files(out))
    candidates = find_candidates(names, root)
    with (
        resumable(out / _SCRATCH) as scratch,
        _test_rows(source, root, settings, rules.spellings, scratch) as test,
    ):
        rows, references, slices = test
        found, failed = transcribe_all(candidates, rows, settings, processes, terms, scratch)
        ranking = rank(found, failed, [*references], slices, rules, terms)
        table = [row | {"format_version": _FORMAT_VERSION} for row in ranking.rows]
        write_json(scratch / RANKING, table)
        _write_texts(ranking, scratch / TEXTS)
        write_comparison(ranking, scratch / PAGE)
        replace_files(scratch, out, "compare", _FILES, _earlier_files(out))
    return ranking


@contextmanager
def _test_rows(
    source: CorpusSettings | None,
    root: Path | None,
    settings: EvaluateSettings,
    column: str | None,
    scratch: Path,
) -> Iterator[tuple[Rows, Sequence[Utterance], dict[str, Groups]]]:
    """With their references, and the slices that are asked for, the entries' own, or duration."""
    asked, required = "--slice" if settings.slices else None, is_asked_for(column)
    if source:
        rules, where = as_test_set(source), source.sources[0].path
        with open_test_rows(rules, where, Path.cwd(), scratch, settings.max_samples) as rows:
            names, cleaned = settings.slices or ("duration_s",), cleaned_folder(where, scratch)
            references = with_spellings(rules, Path.cwd(), cleaned, rows, column, required=required)
            yield rows, references, read_slices(rules, Path.cwd(), cleaned, rows, names, asked)
        return
    with chdir(root or ROOT):
        if not CORPUS.exists():
            raise UserError(
                "The project has no test split yet. Run `dvc repro index`, or give --on."
            )
        params, corpus = load_params(), Corpus.open(CORPUS, root=ROOT, cache=CACHE)
        if not (rows := Rows(corpus, evenly(corpus.rows("test"), settings.max_samples))):
            raise UserError("The project's test split is empty. Name other audio with --on.")
        own = tuple(name for entry in params.models.values() for name in entry.evaluate.slices)
        names = settings.slices or own or ("duration_s",)
        references = with_spellings(params.corpus, ROOT, CLEANED, rows, column, required=required)
        yield rows, references, read_slices(params.corpus, ROOT, CLEANED, rows, names, asked)


def _write_texts(ranking: Ranking, out: Path) -> None:
    sets = [ranking.scored[row["model"]] for row in ranking.rows]
    lines = [["id", "reference", *(row["model"] for row in ranking.rows)]]
    for at, utterance in enumerate(sets[0].utterances):
        texts = (scored.hypotheses[at].text for scored in sets)
        lines.append([utterance.sample_id, utterance.transcript, *texts])
    cells = ((as_cell(" ".join(cell.split())) for cell in line) for line in lines)
    out.write_text("".join("\t".join(line) + "\n" for line in cells), encoding="utf-8")


def _earlier_files(out: Path) -> Sequence[str]:
    with suppress(OSError, UserError, LookupError, TypeError):  # No ranking, or not ours.
        return _FILES if "behind_first" in read_json(out / RANKING)[0] else ()
    return ()
