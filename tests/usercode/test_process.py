import os
import platform
import subprocess

import pytest

import offbeat
from offbeat.models import hardware
from offbeat.usercode import job


def megabytes_kept():
    def resident():
        return int(subprocess.check_output(["ps", "-o", "rss=", str(os.getpid())])) >> 10

    before = resident()
    bytearray(b"x") * (300 << 20)
    return resident() - before


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc's malloc is tuned")
def test_freed_memory_goes_back_to_the_system_again_after_a_job(monkeypatch, tiny_model):
    limits, tune = [], hardware._tune_malloc
    monkeypatch.setattr(hardware, "_tune_malloc", lambda **to: (limits.append(to["mmap_max"]), tune(**to)))
    with job():
        hardware.keep_freed_memory()
        assert limits == [0]
    assert limits == [0, 65536] and megabytes_kept() < 100
    with offbeat.load(tiny_model, device="cpu", speed={"path": "plain"}):
        assert limits[-1] == 0
    assert limits[-1] == 65536
