"""Label or align the new recordings of each source that has `label`."""

from speechmill.base.files import atomic_output, write_json
from speechmill.base.paths import LABELS
from speechmill.params.config import Params


def run(params: Params) -> None:
    with atomic_output(LABELS, folder=True) as out:
        if not (sources := params.corpus.sources_to_label()):
            write_json(out / "none.json", {})  # DVC warns of an empty folder.
        for number, source in sources.items():
            from speechmill.curation.label.source import label_new_recordings  # Slow to import.

            entry = params.labelling_entry(source)
            label_new_recordings(params.corpus, number, entry, out / str(number))
