"""Earlier releases' own code, from this repository's history."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.projects import QUICK_START, Project

COMMIT, LATEST = "53fe4cc", "3629754"


class Release:
    def __init__(self, root):
        self.root, self.env = root, {"PYTHONPATH": str(root)}

    def init(self, folder):
        Project(self.root).command(sys.executable, "-m", "speechmill", "init", folder, env=self.env)
        return Project(folder)

    def ask(self, code, cwd=None):
        """What `code` prints as JSON, when it runs on this release."""
        env = {**os.environ, **self.env}
        command = [sys.executable, "-c", code]
        return json.loads(subprocess.check_output(command, cwd=cwd or self.root, env=env))


def _unpack(commit, root):
    checkout = Path(__file__).parents[1]
    archive = subprocess.run(["git", "archive", commit], cwd=checkout, capture_output=True)
    if archive.returncode:
        pytest.skip(f"The clone lacks the commit {commit}: git fetch --unshallow")
    subprocess.run(["tar", "-xf", "-"], input=archive.stdout, cwd=root, check=True)
    (root / "sitecustomize.py").write_text(QUICK_START)
    return Release(root)


@pytest.fixture(scope="session")
def first_release(tmp_path_factory):
    return _unpack(COMMIT, tmp_path_factory.mktemp(COMMIT))


@pytest.fixture(scope="session")
def latest_release(tmp_path_factory):
    return _unpack(LATEST, tmp_path_factory.mktemp(LATEST))


@pytest.fixture(scope="session")
def _untouched_old_project(first_release, tmp_path_factory):
    return first_release.init(tmp_path_factory.mktemp("old") / "project")


@pytest.fixture
def old_project(_untouched_old_project, tmp_path):
    """As the first release's `speechmill init` wrote it."""
    return _untouched_old_project.copy(tmp_path / "old")
