"""Train under torchrun, resuming by itself, and export the model."""

from speechmill.base.files import read_json
from speechmill.base.paths import ROOT
from speechmill.modeling.downloads import fetch_downloads
from speechmill.modeling.exports import ExportInfo
from speechmill.params.config import Params
from speechmill.project.inputs import inputs_path
from speechmill.release.milestones import MilestoneUploader, fetch_newest_milestone
from speechmill.release.store import open_store
from speechmill.release.warm_start import fetch_pinned
from speechmill.reporting.tracking import Tracker
from speechmill.text.terms import read_terms, write_terms
from speechmill.training.checkpoint_files import checkpoints_in
from speechmill.training.followers import dashboard, following, write_curves
from speechmill.training.job import Job
from speechmill.training.launch.runs import launch, sole_run
from speechmill.training.pins import read_pin


def run(params: Params, name: str) -> None:
    model = params.models[name]
    store = open_store(params.publish.url, ROOT)
    store.check()  # A wrong key or bucket should not wait for the end of training.
    fetch_downloads(model)
    job = Job.prepare(name, model, read_json(inputs_path("train", name)))
    with sole_run(job):
        fetch_newest_milestone(store, job)
        if (pin := read_pin(job.paths, model)) and not checkpoints_in(job.folder):
            fetch_pinned(store, name, pin)
        boards = [dashboard(kind, job) for kind in model.train.log_to]
        with following(Tracker(job).sync, MilestoneUploader(store, job), *boards):
            launch(job)
    if model.terms:
        write_terms(read_terms(ROOT / model.terms), job.paths.export)
        ExportInfo.load(job.paths.export).save(job.paths.export)  # It lists the files.
    write_curves(job.log, ExportInfo.load(job.paths.export).step, job.paths.curves)
