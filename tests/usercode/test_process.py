import os
import platform
import subprocess

import pytest

from offbeat.models.hardware import keep_freed_memory
from offbeat.usercode import job


def megabytes_kept():
    def resident():
        return int(subprocess.check_output(["ps", "-o", "rss=", str(os.getpid())])) >> 10

    before = resident()
    bytearray(b"x") * (300 << 20)
    return resident() - before


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc's malloc is tuned")
def test_freed_memory_goes_back_to_the_system_again_after_a_job():
    with job():
        keep_freed_memory()
    assert megabytes_kept() < 100
    with job():
        keep_freed_memory()
        assert megabytes_kept() > 200
