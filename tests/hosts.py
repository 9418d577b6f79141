"""Hosts for `make test-cluster`. Each has its own network, processes, name and temporary folders.

The test's own namespace is the head. It holds a bridge, which every host joins by a veth pair, and no route out.
"""

import contextlib
import itertools
import os
import runpy
import shlex
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

HEAD = "10.0.0.1"
ADDRESS = f"{HEAD}:6379"
INDOORS = Path(__file__).with_name("ray_indoors")
# A host's name stands for a loopback address, as on Debian and Ubuntu.
HOST = """
set -e
hostname {name}
for folder in {hidden}; do mount -t tmpfs none "$folder"; done
echo '{names}127.0.1.1 {name}' > "$TMPDIR/hosts" && mount --bind "$TMPDIR/hosts" /etc/hosts
echo made && read link
ip link set lo up && ip address add {address}/24 dev eth0 && ip link set eth0 up
{ray} --address={head} --node-ip-address={address} --num-cpus={cpus} --num-gpus={gpus} >&2
echo started && exec cat
"""
NAMES = "127.0.0.1 localhost\n" + "".join(f"10.0.0.{n} node{n}\n" for n in range(1, 30))


def run(command):
    subprocess.run(shlex.split(command), check=True)


def ray_start():
    options = "--object-store-memory=200000000", "--disable-usage-stats"
    return shlex.join([str(Path(sys.executable).with_name("ray")), "start", *options])


class Host:
    def __init__(self, number, hidden, gpus=0):
        """Ray takes our word for the GPUs. There is a core for each, or else a single core."""
        self.link, self.address = f"veth{number}", f"10.0.0.{number}"
        values = {"name": f"host{number}", "address": self.address, "head": ADDRESS, "names": NAMES}
        script = HOST.format(
            hidden=shlex.join(map(str, hidden)), ray=ray_start(), cpus=gpus or 1, gpus=gpus, **values
        )
        apart = "unshare --net --uts --mount --pid --fork --kill-child --mount-proc sh -c"
        self.process = subprocess.Popen(
            [*apart.split(), script], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1
        )
        assert self.process.stdout.readline() == "made\n"
        run(f"ip link add name {self.link} type veth peer name eth0 netns {self.process.pid}")
        run(f"ip link set {self.link} master bridge0 up")
        self.process.stdin.write("linked\n")

    def wait_until_started(self):
        assert self.process.stdout.readline() == "started\n"

    def cut(self):
        """Drop every packet in silence, as a failed switch does."""
        run(f"ip link set {self.link} nomaster")

    def mend(self):
        run(f"ip link set {self.link} master bridge0")

    def kill(self):
        """Lose power. The link goes first, since a dead machine closes no connection."""
        self.cut()
        self.process.kill()
        self.process.communicate()


class Cluster:
    def __init__(self, hidden):
        self.hidden, self.hosts, self._numbers = hidden, {}, itertools.count(2)

    def fill_up_to(self, count, gpus=0):
        self.hosts = {address: host for address, host in self.hosts.items() if host.process.poll() is None}
        new = [Host(next(self._numbers), self.hidden, gpus) for _ in range(count - len(self.hosts))]
        self.hosts |= {host.address: host for host in new}
        for host in new:
            host.wait_until_started()

    def packets_for_elsewhere(self):
        """Count what the head and the live hosts tried to send beyond the bridge."""
        counts = []
        for pid in [
            "self",
            *(host.process.pid for host in self.hosts.values() if host.process.poll() is None),
        ]:
            names, values = (
                line.split() for line in Path(f"/proc/{pid}/net/snmp").read_text().splitlines()[:2]
            )
            counts.append(int(values[names.index("OutNoRoutes")]))
        return counts


@contextlib.contextmanager
def started(private):
    """Start a head with no room for workers. No host can see the folder `private`."""
    assert os.getpid() == 1 and socket.if_nameindex()[0][1] == "lo", "Run these with `make test-cluster`."
    with tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True) as scratch:
        for file, text in {
            "hosts": f"{NAMES}127.0.1.1 head\n",
            "nsswitch.conf": "passwd: files\nhosts: files\n",
        }.items():
            Path(private, file).write_text(text)
            run(f"mount --bind {Path(private, file)} /etc/{file}")
        runpy.run_path(str(INDOORS / "sitecustomize.py"))
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(INDOORS), os.getenv("PYTHONPATH")]))
        run("hostname head")
        run("ip link set lo up")
        run("ip link add name bridge0 address 02:00:00:00:00:01 type bridge")
        run(f"ip address add {HEAD}/24 dev bridge0")
        run("ip link set bridge0 up")
        os.environ.update(
            TMPDIR=scratch, RAY_USAGE_STATS_ENABLED="0", RAY_worker_niceness="0", HF_HUB_OFFLINE="1"
        )
        no_room = "--num-cpus=0 --num-gpus=0 --include-dashboard=false"
        run(f"{ray_start()} --head --port=6379 --node-ip-address={HEAD} {no_room}")
        cluster = Cluster([private, scratch, "/dev/shm"])
        try:
            yield cluster
        finally:  # the head's processes end with the namespace
            for host in cluster.hosts.values():
                host.process.kill()
