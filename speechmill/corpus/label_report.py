"""What the `label` stage made of each source's hours, for the corpus report."""

from pathlib import Path
from typing import Any

from speechmill.base.files import read_json
from speechmill.base.paths import LABELS
from speechmill.corpus.settings import CorpusSettings

LABELS_REPORT = "_report.json"


def read_label_reports(settings: CorpusSettings, root: Path) -> list[dict[str, Any]]:
    files = (root / LABELS / str(number) / LABELS_REPORT for number in settings.sources_to_label())
    return [read_json(file, format_version=1) for file in files]


def describe_labels(report: dict[str, Any]) -> str:
    reasons = (
        f"{reason} {lost['hours']:,.3f} h" + f" ({lost['rows']:,} rows)" * bool(lost["rows"])
        for reason, lost in report["left_out"].items()
    )
    return (
        f"Labels of {report['path']}: {report['hours_in']:,.3f} hours in, "
        f"{report['hours_kept']:,.3f} kept. Left out: {', '.join(reasons) or 'nothing'}."
    )
