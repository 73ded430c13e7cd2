"""Fingerprint what comes from outside, so that later stages re-run exactly when they must."""

from speechmill.base.files import atomic_output
from speechmill.base.paths import INVENTORY, ROOT
from speechmill.params.config import Params
from speechmill.project.auditing import stand_in_for_audits
from speechmill.project.inventory import write_inventory
from speechmill.release.store import open_store
from speechmill.reporting.tracking import send_unsent


def run(params: Params) -> None:
    open_store(params.publish.url, ROOT)  # Missing credentials are known now, before any work.
    with atomic_output(INVENTORY, folder=True) as out:
        write_inventory(params, out)
    stand_in_for_audits(params)
    if params.corpus.sources_to_label():
        from speechmill.curation.label.store import restore_store  # Slow to import.

        restore_store()
    send_unsent()  # Here, since this stage always runs.
