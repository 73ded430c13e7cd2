"""One rank of a run: `python -m speechmill.training.worker RUN_FOLDER`, from the project's root.

`launch` starts it, under torchrun if there are several. `accelerate launch` and `srun` can too.
"""

import os
import re
import sys
import threading
import traceback
from contextlib import nullcontext
from dataclasses import asdict
from pathlib import Path

from speechmill.base.errors import exit_on_user_error
from speechmill.base.paths import ROOT
from speechmill.base.progress import note
from speechmill.base.startup import end_quickly, keep_freed_memory, large_imports
from speechmill.base.workers import exit_when_orphaned
from speechmill.training.claim import claim
from speechmill.training.job import Job
from speechmill.training.launch.agent import AGENT
from speechmill.training.log import Log
from speechmill.training.stopping import Stop


def work(job: Job, stop: Stop) -> None:
    # Imported only now, so that a signal during the slow imports is already caught.
    with large_imports():
        from speechmill.training.export import export_checkpoint
        from speechmill.training.loop import Run
        from speechmill.training.world import join

    world = join(job.settings.train)
    if world.device.type == "cpu" and not job.settings.batch.auto:  # That leaves no memory spare.
        keep_freed_memory()
    with claim(job.paths.runs) if world.leads else nullcontext():
        log = Log(job.log if world.leads else None)
        run = Run(job, world, stop, log)
        steps, base_share = run.to_export() if run.train() else ([], 0.0)
        if steps and world.leads:
            progress, dev = run.state.progress, run.dev.utterances
            del run
            last = job.folder / f"step-{progress.step}"
            export_checkpoint(
                last,
                job.paths.export,
                ROOT,
                steps=steps,
                base_share=base_share,
                dev=dev,
                tokenizer=job.paths.tokenizer,
            )
            log.event("finished", progress.step, progress=asdict(progress))
    if job.settings.train.nodes > 1:
        world.gather(None)  # torchrun would give the export only 5 minutes more than other nodes.


def end_with_parent() -> None:
    """torchrun puts each rank in a session of its own, where it would outlive a killed launcher."""
    exit_when_orphaned(int(os.environ[AGENT]) if os.environ.get(AGENT) else None)


def main() -> int:
    threading.Thread(target=end_with_parent, daemon=True).start()
    try:
        with exit_on_user_error():
            job = Job.load(Path(sys.argv[1]))
            stop = Stop(job.folder, job.settings.train.time_limit_s)
            stop.catch_signals()
            work(job, stop)
    except SystemExit as error:
        return int(error.code or 0)
    except Exception as error:
        if re.search("Connection (closed|reset) by peer|Broken pipe", str(error)):
            note(f"Rank {os.environ.get('RANK', 0)} lost contact with another rank.")
        elif re.search("Timed out waiting|[Ww]ait timeout|timed out after", str(error)):
            note(f"Rank {os.environ.get('RANK', 0)} gave up waiting for another (train.timeout_s).")
        else:
            traceback.print_exc()
        return 1
    return 0


if __name__ == "__main__":
    end_quickly()
    status = main()
    import multiprocessing

    for loader_worker in multiprocessing.active_children():
        loader_worker.kill()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)  # A usual exit would wait for threads that may be waiting for a dead rank.
