"""Every attempt here is aimed at a file, a process or a loopback server that the test has made."""

import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

from offbeat.errors import InputError, RunError
from offbeat.sandbox import client
from offbeat.sandbox.client import Sandbox


@pytest.fixture(scope="module")
def sandbox():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MY_TOKEN", "hunter2")
        made = Sandbox("a test", seconds=10, memory=0.5)
    yield made
    made.close()


def run(sandbox, code, **options):
    with sandbox.start({"kind": "script", "code": code}, **options) as process:
        return process.wait()


def test_real_python_runs_with_the_installed_packages(sandbox):
    code = """
import asyncio, concurrent.futures, sqlite3, tempfile, numpy
asyncio.run(asyncio.sleep(0))
sqlite3.connect(tempfile.mkdtemp() + "/a.db").execute("create table t (a)")
with concurrent.futures.ThreadPoolExecutor() as pool:
    print(pool.submit(numpy.dot, [1, 2], [3, int(input())]).result(), "é")
"""
    ending = run(sandbox, code, stdin="4\n")
    assert (ending.stdout, ending.stderr, ending.failure) == ("11 é\n", "", None)


@pytest.mark.parametrize(
    "attempt",
    [
        "open(file).read()",
        "open(file, 'a')",
        "os.open(file, os.O_RDONLY | os.O_TRUNC)",
        "os.listdir(folder)",
        "open(folder + '/new', 'w')",
        "os.remove(file)",
        "os.rename(file, 'mine')",
        "os.link(file, 'mine')",
        "os.symlink(file, 'mine')",
        "os.truncate(file, 0)",
        "os.chmod(file, 0)",
        "os.chown(file, 1, 1)",
        "os.utime(file, (0, 0))",
        "os.setxattr(file, 'user.a', b'')",
    ],
)
def test_the_users_files_are_out_of_reach(sandbox, tmp_path, attempt):
    (file := tmp_path / "secret").write_text("hunter2")
    before = file.stat()
    ending = run(sandbox, f"import os\nfile, folder = {str(file)!r}, {str(tmp_path)!r}\n{attempt}")
    assert ending.failure.startswith("PermissionError")
    assert (list(tmp_path.iterdir()), file.stat()) == ([file], before)


def test_a_file_that_may_be_read_cannot_be_changed(sandbox, tmp_path):
    (file := tmp_path / "shared").write_text("text")
    assert run(sandbox, f"print(open({str(file)!r}).read())", readable=[file]).stdout == "text\n"
    for flags in (os.O_WRONLY, os.O_RDONLY | os.O_TRUNC):
        assert run(sandbox, f"import os; os.open({str(file)!r}, {flags})", readable=[file]).failure
    assert file.read_text() == "text"


def test_a_folder_of_the_users_on_the_path_is_not_shared(tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text("")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    assert "No module named" in run(Sandbox("a test", 10, 1), "import mine").failure


def test_no_variable_or_open_file_is_inherited(sandbox):
    code = "import os; print(os.environ, [fd for fd in range(64) if os.path.exists(fd)])"
    with sandbox.start({"kind": "script", "code": "import time; time.sleep(9)"}):
        printed = run(sandbox, code).stdout
    assert "hunter2" not in printed
    assert printed.endswith("[0, 1, 2, 3]\n")


@pytest.mark.parametrize("kind", ["tcp", "udp", "unix"])
def test_there_is_no_network(sandbox, kind):
    family = socket.AF_UNIX if kind == "unix" else socket.AF_INET
    form = socket.SOCK_DGRAM if kind == "udp" else socket.SOCK_STREAM
    with socket.socket(family, form) as server:
        server.bind(f"\0offbeat-test-{os.getpid()}" if kind == "unix" else ("127.0.0.1", 0))
        if kind != "udp":
            server.listen()
        code = f"import socket; s = socket.socket({family}, {form}); s.connect({server.getsockname()!r}); s.send(b'x')"
        assert run(sandbox, code).failure.startswith("PermissionError")
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.recv(1) if kind == "udp" else server.accept()


@pytest.mark.parametrize(
    "attempt",
    [
        "os.kill(pid, 9)",
        "open(f'/proc/{pid}/environ').read()",
        "open(f'/proc/{pid}/mem')",
        "open(f'/proc/{pid}/fd/1').read()",  # a file in memory, as a job's tests are
        "resource.prlimit(pid, resource.RLIMIT_NOFILE, (0, 0))",
        "fcntl.fcntl(0, fcntl.F_SETOWN, pid)",
        "os.fork()",
        "subprocess.run([sys.executable, '-c', ''])",
        "os.execv(sys.executable, ['python', '-c', ''])",
        "mmap.mmap(-1, 4096)",
    ],
)
def test_no_other_process_can_be_reached_or_started(sandbox, attempt):
    with (
        os.fdopen(os.memfd_create("mine")) as file,
        subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=file) as other,
    ):
        ending = run(
            sandbox, f"import fcntl, mmap, os, resource, subprocess, sys\npid = {other.pid}\n{attempt}"
        )
        assert ending.failure.startswith("PermissionError")
        assert other.poll() is None


@pytest.mark.parametrize(
    ("code", "seconds", "failure"),
    [
        ("while True: pass", 0.1, "longer than 0.1 s"),
        ("import time; time.sleep(99)", 0.1, "longer than 0.1 s"),
        ("bytearray(1 << 30)", 10, "MemoryError"),
        ("import resource; resource.setrlimit(resource.RLIMIT_AS, (-1, -1))", 10, "not allowed"),
        ("while True: print('x' * 999_999)", 10, "wrote more than 16 MiB"),
        ("while True: open('a', 'wb').write(bytes(1 << 20))", 10, "wrote more than 64 MiB"),
        (
            "import threading, time\nthreading.stack_size(1 << 16)\n"
            "for _ in range(99): threading.Thread(target=time.sleep, args=[99]).start()",
            10,
            "more than 64 threads",
        ),
        ("import ctypes; ctypes.string_at(0)", 10, "signal 11"),
        ("exit(3)", 10, "status 3"),
    ],
)
def test_limits(sandbox, code, seconds, failure):
    assert failure in run(sandbox, code, seconds=seconds).failure


def test_nothing_is_left_for_the_next_job(sandbox):
    code = """
import math, os
print(os.getcwd(), os.listdir(), math.pi, sep="\\n")
math.pi = 3
os.makedirs("a/b")
os.mkdir("a/locked", 0)
"""
    for _ in range(2):
        scratch, files, pi = run(sandbox, code).stdout.splitlines()
        assert (Path(scratch).exists(), files, pi[:4]) == (False, "[]", "3.14")


def test_jobs_end_when_offbeat_is_killed(tmp_path):
    program = """
import os, time
from offbeat.sandbox.client import Sandbox
sandbox = Sandbox("a test", 99, 1)
with sandbox.start({"kind": "script", "code": "import os; print(os.getpid(), flush=True)\\nwhile True: pass"}) as job:
    while not (printed := os.pread(job.files[0].fileno(), 99, 0)):
        time.sleep(0.01)
    print(int(printed), flush=True)
    os.kill(os.getpid(), 9)
"""
    done = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, env=os.environ | {"TMPDIR": str(tmp_path)}
    )
    assert done.returncode == -signal.SIGKILL
    for _ in range(3000):
        if not any(tmp_path.iterdir()):
            break
        time.sleep(0.01)
    assert not any(tmp_path.iterdir())
    assert not Path(f"/proc/{int(done.stdout)}").exists()


def test_a_closed_sandbox_runs_nothing():
    (sandbox := Sandbox("a test", 1, 1)).close()
    with pytest.raises(RunError, match="takes no more jobs"):
        run(sandbox, "")


@pytest.mark.parametrize(
    ("lack", "fix"),
    [
        ("import ctypes.util; ctypes.util.find_library = {'c': 'libc.so.6'}.get", "apt install libseccomp2"),
        ("sys.modules['landlock'] = None", "pip install landlock"),
        ("deny('landlock_create_ruleset')", "Linux 5.13"),
        ("deny('landlock_restrict_self')", "Linux 5.13"),
        ("deny('capset')", "privileges"),
    ],
)
def test_a_machine_that_cannot_confine_is_refused(monkeypatch, lack, fix):
    deny = """
def deny(call):
    import errno, pyseccomp
    rules = pyseccomp.SyscallFilter(pyseccomp.ALLOW)
    rules.add_rule(pyseccomp.ERRNO(errno.ENOSYS), call)
    rules.load()
"""
    monkeypatch.setattr(
        client, "_SERVER", client._SERVER.replace("from offbeat", f"{deny}{lack}\nfrom offbeat")
    )
    with pytest.raises(InputError, match=f"reward: code needs the sandbox.*{fix}"):
        Sandbox("reward: code", 1, 1)
