import resource
import sys

import psutil
import pytest

from speechmill.base import memory
from speechmill.base.errors import UserError

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="The limits are Linux's.")


def test_a_containers_limit_counts_but_not_its_cached_files(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "_CGROUP", tmp_path)
    (tmp_path / "memory.stat").write_text("anon 3000000\nfile 6000000\n")
    (tmp_path / "memory.max").write_text("10000000\n")
    memory.require_memory(7e6, "The model")
    with pytest.raises(UserError, match=r"The model needs 0\.008 GB .* and 0\.007 GB is free"):
        memory.require_memory(8e6, "The model")
    (tmp_path / "memory.max").write_text("max\n")
    memory.require_memory(8e6, "The model")


def test_the_limit_of_ulimit_counts():
    limits = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 10**8, limits[1]))
    try:
        free = memory.free_bytes()
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)
    assert free == pytest.approx(1e8, rel=0.2)
