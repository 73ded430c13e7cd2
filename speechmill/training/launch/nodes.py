"""Where a run's ranks are started: here, on SSH hosts, or on Slurm."""

import os
import signal
import sys
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from typing import Protocol

from speechmill.base.paths import nearest_root
from speechmill.params.training import MEETING_FOLDER
from speechmill.training.job import Job
from speechmill.training.launch.agent import AGENT, LIFELINE, Agents, OnLine, agent_command
from speechmill.training.launch.slurm import Submission
from speechmill.training.launch.ssh import start_on_hosts

_KILLED = (
    "The training process was killed, as the system does when memory runs out. If so, lower the "
    "caps under `batch`, or train less, with train.top_layers or train.lora."
)


class Nodes(Protocol):
    def running(self) -> bool:
        """False once the run has ended, and all its output has been passed on. Ask it often."""


def start_nodes(job: Job, on_line: OnLine) -> AbstractContextManager[Nodes]:
    """Leaving the block ends whatever still runs."""
    if job.settings.train.slurm:
        return closing(Submission(job, on_line))
    if job.settings.train.hosts:
        return start_on_hosts(job, on_line)
    if job.settings.train.processes == 1:
        return closing(_OneRank(job, on_line))
    return _start_here(job, on_line)


class _OneRank(Agents):
    """Starts and restarts it without torchrun, whose own import of PyTorch takes seconds."""

    def __init__(self, job: Job, on_line: OnLine) -> None:
        super().__init__()
        self._job, self._on_line, self._starts = job, on_line, 0
        self._start_rank()

    def _start_rank(self) -> None:
        place = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", AGENT: str(os.getpid())}
        place["TORCHELASTIC_RESTART_COUNT"] = str(self._starts)
        command = [sys.executable, "-u", "-m", self._job.worker, str(self._job.folder)]
        self.start(command, self._on_line, {**os.environ, **place})
        self._starts += 1

    def running(self) -> bool:
        if super().running():
            return True
        if self.processes[0].returncode == -signal.SIGKILL:
            self._on_line(_KILLED)
        if not self.processes[0].returncode or self._starts > self._job.settings.train.max_restarts:
            return False
        self.close()
        self._start_rank()
        return True

    def close(self) -> None:
        for process in self.processes:  # Its loader's workers are in its group.
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
        super().close()


@contextmanager
def _start_here(job: Job, on_line: OnLine) -> Iterator[Nodes]:
    with tempfile.TemporaryDirectory(prefix="speechmill-") as meeting, closing(Agents()) as agents:
        rendezvous = (f"--rdzv-endpoint={meeting}/nodes", "--rdzv-conf=store_type=file")
        command = agent_command(job, *rendezvous, "--local-addr=127.0.0.1")
        env = {**os.environ, MEETING_FOLDER: meeting, LIFELINE: "0"}
        if not nearest_root():  # The working folder may be a model's, with a `torch.py` in it.
            env["PYTHONSAFEPATH"] = "1"
        agents.start(command, on_line, env)
        yield agents
