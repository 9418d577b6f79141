"""This module makes a process give up, for good, everything that a model's code must not have.

Landlock decides which files it may open, and seccomp which system calls it may make. Neither needs root or user
namespaces, which containers and recent distributions deny.
"""

import ctypes
import errno
import fcntl
import mmap
import os
import resource
import signal
import socket
import sys
import termios
from collections.abc import Iterable
from pathlib import Path

import pyseccomp as seccomp
from landlock import FSAccess, Ruleset

MAX_FILE_BYTES = 16 << 20  # standard output and standard error are files too
MAX_OPEN_FILES = 64

# Python's own folders are added to these. None of them holds a user's files.
_SYSTEM = (
    *(
        "/lib",
        "/lib64",
        "/usr/lib",
        "/usr/lib64",
        "/usr/local/lib",
        "/usr/share/zoneinfo",
        "/etc/ld.so.cache",
    ),
    *("/dev/urandom", "/proc/cpuinfo", "/proc/meminfo", "/sys/devices/system/cpu"),
)

# These calls touch only the process itself, or files that Landlock guards. It does not guard a file's mode, owner
# or times, so the calls that change those are missing, as are those for sockets, signals and new processes.
_ALLOWED = """
    read readv pread64 preadv preadv2 write writev pwrite64 pwritev lseek close close_range dup dup2 dup3 pipe pipe2
    fsync fdatasync ftruncate fadvise64 stat lstat fstat newfstatat statx statfs fstatfs access faccessat faccessat2
    readlink readlinkat getdents64 getcwd chdir fchdir mkdir mkdirat rmdir unlink unlinkat rename renameat renameat2
    umask brk munmap mremap mprotect madvise membarrier get_mempolicy futex set_robust_list set_tid_address rseq
    exit exit_group restart_syscall rt_sigaction rt_sigprocmask rt_sigreturn rt_sigpending rt_sigsuspend
    rt_sigtimedwait sigaltstack alarm setitimer getitimer pause nanosleep clock_nanosleep clock_gettime clock_getres
    gettimeofday time times poll ppoll select pselect6 epoll_create1 epoll_ctl epoll_wait epoll_pwait eventfd2
    sendto recvfrom getsockname getpid getppid gettid getuid geteuid getgid getegid getrlimit getrusage getrandom
    getcpu uname sysinfo sched_yield sched_getaffinity sched_get_priority_min sched_get_priority_max
"""
_CLONE_THREAD, _CLONE_NAMESPACES = 0x10000, 0x7E020000
_PR_SET_PDEATHSIG, _CAPABILITY_VERSION = 1, 0x20080522
_FILE, _FOLDER = FSAccess.READ_FILE, FSAccess.READ_FILE | FSAccess.READ_DIR

_libc = ctypes.CDLL(None, use_errno=True)


def system_call_filter() -> seccomp.SyscallFilter:
    """Returns the filter under which every call that is not listed here fails with "Operation not permitted"."""
    rules = seccomp.SyscallFilter(seccomp.ERRNO(errno.EPERM))

    def allow(name: str, argument: int, mask: int, *values: int) -> None:
        for value in values:
            rules.add_rule(seccomp.ALLOW, name, seccomp.Arg(argument, seccomp.MASKED_EQ, mask, value))

    for name in _ALLOWED.split():
        rules.add_rule(seccomp.ALLOW, name)
    whole = 0xFFFFFFFF
    for name, flags in (("open", 1), ("openat", 2)):  # before Linux 6.2, Landlock lets a reader truncate
        allow(name, flags, os.O_ACCMODE, os.O_WRONLY, os.O_RDWR)
        allow(name, flags, os.O_ACCMODE | os.O_TRUNC, os.O_RDONLY)
    allow("clone", 0, _CLONE_THREAD | _CLONE_NAMESPACES, _CLONE_THREAD)
    rules.add_rule(
        seccomp.ERRNO(errno.ENOSYS), "clone3"
    )  # its flags cannot be seen, and libc then uses clone
    allow("mmap", 3, mmap.MAP_SHARED, 0)  # shared memory can outlive its mapping, and so escape the limit
    allow("prlimit64", 0, whole, 0)
    allow(
        "socketpair", 1, 0xF, socket.SOCK_STREAM
    )  # asyncio needs a pair, and a stream has only its other end
    # Other commands could have a signal sent to another process.
    allow(
        "fcntl", 1, whole, fcntl.F_GETFD, fcntl.F_SETFD, fcntl.F_GETFL, fcntl.F_SETFL, fcntl.F_DUPFD_CLOEXEC
    )
    allow("fcntl", 1, whole, fcntl.F_GETLK, fcntl.F_SETLK)
    allow("ioctl", 1, whole, termios.TCGETS, termios.FIOCLEX, termios.FIONCLEX, termios.FIONBIO)
    return rules


class Confinement:
    """A confinement is worked out once, in the server, so that each process has little to do to enter it."""

    def __init__(self) -> None:
        self._calls = system_call_filter()
        paths = map(Path, (*sys.path, f"{sys.base_prefix}/lib", *_SYSTEM))
        self._rights = {str(path): _FOLDER if path.is_dir() else _FILE for path in paths if path.exists()}
        self._rights[os.devnull] = _FILE | FSAccess.WRITE_FILE
        ctypes.set_errno(0)  # the library takes any errno for a failure
        self._all_rights = FSAccess.all()

    def enter(self, readable: Iterable[str], scratch: str, memory: int) -> None:
        """Confines this process, which must have one thread. If a step fails it raises, and nothing may be run."""
        _set_limits(memory)
        ctypes.set_errno(0)
        files = Ruleset(self._all_rights)
        for path, rights in (
            self._rights | dict.fromkeys(readable, _FILE) | {scratch: self._all_rights}
        ).items():
            files.allow(path, rules=rights)
        files.apply()
        self._calls.load()


def _set_limits(memory: int) -> None:
    limits = {
        resource.RLIMIT_AS: memory,
        resource.RLIMIT_FSIZE: MAX_FILE_BYTES,
        resource.RLIMIT_NOFILE: MAX_OPEN_FILES,
        resource.RLIMIT_CORE: 0,
    }
    for kind, value in limits.items():
        hard = resource.getrlimit(kind)[1]
        resource.setrlimit(kind, (value if hard == resource.RLIM_INFINITY else min(value, hard),) * 2)
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)  # Python ignores it, and it tells the server of the limit

    # Without its capabilities, root cannot raise a limit again.
    header, nothing = (ctypes.c_uint32 * 2)(_CAPABILITY_VERSION, 0), (ctypes.c_uint32 * 6)()
    if _libc.capset(header, nothing) or _libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0):
        raise OSError(ctypes.get_errno(), "the process cannot give up its privileges")
