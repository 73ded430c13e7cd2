"""Real projects from `speechmill init`, cut down to a few clips, steps and parameters."""

import json
import multiprocessing
import os
import re
import runpy
import shutil
import sqlite3
import subprocess
import sys
import tempfile
import time
from contextlib import chdir, closing
from pathlib import Path
from unittest import mock

import psutil
import pyarrow.parquet as pq
import pytest
import yaml
from filelock import FileLock

import speechmill
from speechmill.base.files import remove
from speechmill.project.init import create_project

STACK = {"layers": 2, "width": 16, "heads": 2, "feed_forward": 32}
SORTED = {"looseness": 0.03, "buckets": None}
SMALL = {
    "recipe": "cohere",
    "preset": "tiny",
    "model": {"mel_bins": 16, "subsampling_channels": 4, "encoder": STACK, "decoder": STACK},
    "features": {"precompute": False},
    "batch": {**SORTED, "max_seconds": 4},
    "train": {
        "steps": 8,
        "learning_rate": 0.002,
        # Some biases have no true gradient, and with a small eps Adam would amplify its rounding.
        "eps": 1e-4,
        "dropout": 0.1,
        "checkpoint_every": 4,
        "log_every": 1,
        "dev_samples": 2,
        "max_restarts": 0,
    },
}
ROWS = {"train": 12, "dev": 2, "test": 2}  # Of Hindi, and of English.
# For programs that are not today's Speechmill, which does the same: see base/startup.py.
QUICK_START = "import atexit, gc; gc.set_threshold(100_000); atexit.register(gc.freeze)\n"


class Project:
    """Its one entry is `cohere`, and its corpus `demo/small.parquet`."""

    def __init__(self, root):
        self.root = Path(root)

    @classmethod
    def create(cls, root):
        create_project(root)
        return cls(root).shrink()

    def shrink(self):
        table = pq.read_table(self.root / "demo/manifest.parquet")
        rows = table.to_pylist()
        chosen = [
            number
            for language in ("hi", "en")
            for split, count in ROWS.items()
            for number in [
                n
                for n, row in enumerate(rows[:-1])
                if (row["language"], row["split"]) == (language, split)
            ][-count:]
        ]
        pq.write_table(table.take(chosen), self.root / "demo/small.parquet")
        for tar in (self.root / "demo").glob("*.tar"):
            if tar.stem not in ("hi", "en"):
                tar.unlink()
        params = {"corpus": {"sources": [{"path": "demo/small.parquet"}]}}
        params |= {"models": {"cohere": json.loads(json.dumps(SMALL))}}
        (self.root / "params.yaml").write_text(yaml.safe_dump(params))
        return self

    def copy(self, root):
        shutil.copytree(self.root, root, symlinks=True)
        return Project(root)

    def set(self, key, value):
        """`key` is dotted, from the top of `params.yaml`."""
        params = section = yaml.safe_load((self.root / "params.yaml").read_text())
        *parents, last = key.split(".")
        for parent in parents:
            section = section.setdefault(parent, {})
        section[last] = value
        (self.root / "params.yaml").write_text(yaml.safe_dump(params))
        return self

    def set_train(self, **values):
        for key, value in values.items():
            self.set(f"models.cohere.train.{key}", value)
        return self

    def eject(self, recipe="cohere"):
        if not (self.root / "models" / recipe / "recipe.py").exists():
            from speechmill.project.eject import eject_recipe

            eject_recipe(self.root, recipe)
        return self

    def add_code(self, file, code):
        if file.startswith("models/"):
            self.eject(Path(file).parts[1])
        with (self.root / file).open("a") as source:
            source.write(f"\n{code}\n")
        return self

    def command(self, *words, fails=False, env=None, timeout=600):
        """Its output and errors, as one text. A failure must have no traceback."""
        done = subprocess.run(
            [str(word) for word in words],
            cwd=self.root,
            env={**os.environ, **(env or {})},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=timeout,
        )
        assert (done.returncode != 0) == fails, done.stdout
        assert "Traceback" not in done.stdout, done.stdout
        return done.stdout

    def repro(self, *words, env=None):
        """The stages whose commands ran, but for `inventory`."""
        output = self.command("dvc", "repro", *words, env=env)
        return [s for s in re.findall(r"Running stage '([\w@-]+)'", output) if s != "inventory"]

    def run_stages(self, *stages):
        """In this process and without DVC, which is much quicker."""
        for stage in stages:
            names = [] if stage in ("inventory", "label", "clean", "index") else ["cohere"]
            with chdir(self.root), mock.patch("sys.argv", [f"stages/{stage}.py", *names]):
                runpy.run_path(f"stages/{stage}.py", run_name="__main__")
        return self

    def prepare(self):
        """Everything before `train`."""
        stages = "inventory clean index pin tokenizer lengths features probe bucket"
        return self.run_stages(*stages.split())

    def start_training(self, **options):
        """The `train` stage as DVC starts it: launcher, torchrun and ranks."""
        self.run_stages("inventory", "bucket")
        return self.start(sys.executable, "stages/train.py", "cohere", **options)

    def start(self, *words, env=None, **options):
        return subprocess.Popen(
            words,
            cwd=self.root,
            env={**os.environ, **(env or {})},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            **options,
        )

    def job(self, name="cohere"):
        from speechmill.base.files import read_json
        from speechmill.params.config import load_params
        from speechmill.project.inputs import inputs_path
        from speechmill.training.job import Job

        self.run_stages("inventory")
        with chdir(self.root):
            inputs = read_json(inputs_path("train", name))
            return Job.prepare(name, load_params().models[name], inputs)

    def start_ranks(self, **env):
        """Real ranks, forked from a process that has done the slow imports, with no launcher."""
        job = self.job()
        self.run_stages("bucket")
        job.save(self.root / job.folder)
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["tests.preload"])
        size, scratch = job.settings.train.processes, Path(tempfile.mkdtemp(dir=self.root / "data"))
        env |= {"WORLD_SIZE": str(size), "SPEECHMILL_MEETING_FOLDER": str(scratch)}
        ranks = [
            context.Process(target=_rank, args=(self.root, job.folder, number, env, scratch))
            for number in range(size)
        ]
        for rank in ranks:
            rank.start()
        return Ranks(ranks, scratch)

    def train(self, fails=False, **env):
        return self.start_ranks(**env).wait(fails)

    @property
    def run_folder(self):
        return self.root / self.job().folder

    def log(self, name="cohere"):
        from speechmill.training.log import LogReader

        runs = sorted(self.root.glob(f"data/runs/{name}/*/log.jsonl"), key=os.path.getmtime)
        return LogReader(runs[-1]).new_records() if runs else []

    def events(self, kind):
        return [record for record in self.log() if record.get("event") == kind]

    def curve(self, key="train/loss", name="cohere"):
        return {r["step"]: r["metrics"][key] for r in self.log(name) if key in r.get("metrics", {})}

    def wait_for_step(self, step, name="cohere", timeout=300):
        deadline = time.monotonic() + timeout
        while max(self.curve(name=name), default=0) < step:
            assert time.monotonic() < deadline, f"step {step} was never reached"
            time.sleep(0.02)

    def planned_ids(self, step):
        """The sample ids in each slot of a step, counted from 0."""
        from speechmill.batching.buckets import open_plan

        entry, folder = self.job().settings, self.root / "data/buckets/cohere"
        plan = open_plan(folder, entry.batch, seed=0, micro_batches=entry.train.micro_batches)
        ids = pq.read_table(self.root / "data/corpus/kept")["sample_id"]
        return [ids.take(rows).to_pylist() for rows in plan.step(step)]

    def processes(self):
        """Every live process that works in this project."""
        return [
            process
            for process in psutil.process_iter(["cwd", "status"])
            if process.info["cwd"] == str(self.root) and process.info["status"] != "zombie"
        ]

    def mlflow(self, sql):
        with closing(sqlite3.connect(self.root / "mlflow.db")) as database:
            return database.execute(sql).fetchall()

    def exported(self):
        from safetensors.torch import load

        return load((self.root / "data/models/cohere/model.safetensors").read_bytes())

    def checkpoint(self, step):
        """Every tensor of it, whole: weights, buffers, EMA and optimiser."""
        import torch
        import torch.distributed.checkpoint as dcp

        folder = str(self.run_folder / f"step-{step}")
        saved = dcp.HuggingFaceStorageReader(folder).read_metadata().state_dict_metadata
        tensors = {key: torch.empty(t.size, dtype=t.properties.dtype) for key, t in saved.items()}
        dcp.load(tensors, storage_reader=dcp.HuggingFaceStorageReader(folder), no_dist=True)
        return tensors


def copy_library(folder):
    """A library that a test may change, and the environment in which commands use it."""
    package = Path(speechmill.__file__).parent
    shutil.copytree(package, folder / "speechmill", ignore=shutil.ignore_patterns("__pycache__"))
    (folder / "speechmill/template").mkdir()
    for name in ("models", "stages"):
        (folder / "speechmill/template" / name).symlink_to(package.with_name(name))
    return {"PYTHONPATH": str(folder)}


def assert_identical(ours, theirs):
    assert ours.keys() == theirs.keys()
    assert [key for key in ours if not ours[key].equal(theirs[key])] == []


def assert_same_to_rounding(ours, theirs):
    """Within a thousandth of each tensor's own scale, so that small moments count too."""
    assert ours.keys() == theirs.keys()
    for key, tensor in theirs.items():
        allowed = 1e-3 * tensor.abs().max() + (1e-12 if key.endswith("_sq") else 1e-6)
        assert (ours[key] - tensor).abs().max() <= allowed, key


class Ranks:
    def __init__(self, processes, scratch):
        self.processes, self._scratch = processes, scratch

    def wait(self, fails=False, timeout=120):
        """All that they printed."""
        deadline = time.monotonic() + timeout
        for process in self.processes:
            process.join(max(deadline - time.monotonic(), 0))
        hung = [process for process in self.processes if process.is_alive()]
        for process in hung:
            process.kill()
        output = "".join(file.read_text() for file in sorted(self._scratch.glob("*.txt")))
        assert not hung, f"a rank hangs\n{output}"
        assert any(process.exitcode for process in self.processes) == fails, output
        return output


def _rank(root, folder, number, env, scratch):
    os.chdir(root)
    os.environ.update(env, RANK=str(number), LOCAL_RANK=str(number))
    with (scratch / f"{number}.txt").open("w") as output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    sys.argv = ["worker", str(folder)]
    runpy.run_module("speechmill.training.worker", run_name="__main__")


def built_once(tmp_path_factory, name, build):
    """A copy of the project that `build(root)` makes, which only one of xdist's workers calls."""
    base = tmp_path_factory.getbasetemp()
    shared = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / f"{name}-original"
    with FileLock(f"{shared}.lock"):
        if not (shared / "whole").exists():
            remove(shared)  # What a failed build left.
            shared.mkdir()
            build(shared / "project")
            (shared / "whole").touch()
    return Project(shared / "project").copy(tmp_path_factory.mktemp(name) / "project")


@pytest.fixture(scope="session")
def prepared(tmp_path_factory):
    """A project that is ready to train. Tests change only copies of it."""
    return built_once(tmp_path_factory, "prepared", lambda root: Project.create(root).prepare())


@pytest.fixture
def project(prepared, tmp_path):
    return prepared.copy(tmp_path / "project")


@pytest.fixture(scope="session")
def trained(prepared, tmp_path_factory):
    """`prepared` after an unbroken run in one process: what other runs must match."""
    return built_once(tmp_path_factory, "trained", lambda root: prepared.copy(root).train())


@pytest.fixture(scope="session")
def judge(trained):
    """An export that knows Hindi and English, though hardly a word of them."""
    return trained.root / "data/models/cohere"


@pytest.fixture
def new_project(tmp_path):
    """A project in which nothing has run yet."""
    return Project.create(tmp_path / "project")
