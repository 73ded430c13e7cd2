"""Takes a test set's references from a column that lists their accepted spellings."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from speechmill.base.errors import UserError
from speechmill.corpus.rows import Rows
from speechmill.corpus.settings import CorpusSettings
from speechmill.corpus.store import Utterance
from speechmill.text.writing.accepted import read_slots


def with_spellings(
    settings: CorpusSettings,
    root: Path,
    cleaned: Path,
    rows: Rows,
    column: str | None,
    *,
    required: bool,
) -> Sequence[Utterance]:
    """A row whose cell is blank keeps its transcript, which is all that training ever sees."""
    if not column:
        return rows
    from speechmill.corpus.other_columns import no_such_column, read_columns  # Polars is slow.

    table, others = read_columns(settings, root, cleaned, rows, [column])
    if required and not table[column].count():
        raise no_such_column("Accepted spellings", column, "the test set", others)
    found = []
    for utterance, listed in zip(rows, table[column], strict=True):
        try:
            has_words = listed and read_slots(listed)
        except UserError as error:
            raise UserError(f'Row {utterance.sample_id!r}, column "{column}": {error}') from None
        found.append(replace(utterance, transcript=listed) if has_words else utterance)
    return found
