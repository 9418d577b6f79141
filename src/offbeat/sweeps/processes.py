"""This module runs a sweep's jobs side by side, each in a process with its share of the cores or GPUs."""

import contextlib
import multiprocessing
import multiprocessing.connection
import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from offbeat.console.signals import Stop


def shares(slots: int, cores: int, gpus: Sequence[str]) -> list[dict[str, str]]:
    """Gives each slot its environment. With 2 slots, GPUs 0 to 3 go as "0,2" and "1,3", and a lone one is shared."""
    threads = {"OMP_NUM_THREADS": str(max(cores // slots, 1))}
    own = [",".join(gpus[slot % len(gpus) :: slots]) if gpus else "" for slot in range(slots)]
    return [
        threads
        | ({"CUDA_VISIBLE_DEVICES": names, "OFFBEAT_RUNS_PER_GPU": str(own.count(names))} if names else {})
        for names in own
    ]


def _machine() -> tuple[int, list[str]]:
    import torch

    count = torch.cuda.device_count()
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(count))))
    return torch.get_num_threads(), visible.split(",")[:count]


def _child(work: Callable[[], Any], environment: dict[str, str], pipe: Any) -> None:
    os.setpgrp()  # Ctrl-C reaches it once, through its parent, since a second would not wait for the checkpoint
    os.environ.update(environment, MKL_NUM_THREADS=environment["OMP_NUM_THREADS"])
    threading.Thread(target=_stop_with_parent, daemon=True).start()
    result = work()
    with contextlib.suppress(BrokenPipeError):
        pipe.send(result)


def _stop_with_parent() -> None:
    """Has the run save and stop once the sweep's process is gone. One that is killed cannot say so itself."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os.kill(os.getpid(), signal.SIGTERM)


def side_by_side(jobs: Sequence[Callable[[], str | None]], slots: int) -> Iterator[tuple[int, str | None]]:
    """Yields each job's index and what it returned, as they end. A signal is passed on, and starts no more."""
    context, stop = multiprocessing.get_context("spawn"), Stop()
    waiting, free = deque(enumerate(jobs)), shares(min(slots, len(jobs)) or 1, *_machine())
    running: dict[Any, tuple[int, Any, dict[str, str]]] = {}
    with stop.on_signals():
        try:
            while (waiting or running) and not stop.requested:
                while waiting and free:
                    (index, work), (ours, theirs) = waiting.popleft(), context.Pipe(duplex=False)
                    running[ours] = (
                        index,
                        context.Process(target=_child, args=(work, free[-1], theirs)),
                        free.pop(),
                    )
                    running[ours][1].start()
                    theirs.close()
                for pipe in multiprocessing.connection.wait(list(running), timeout=0.1):
                    index, process, share = running.pop(pipe)
                    free.append(share)
                    yield index, _result(pipe, process)
        finally:
            for _, process, _ in running.values():
                os.kill(process.pid, signal.SIGTERM)
            for _, process, _ in running.values():
                process.join()


def _result(pipe: Any, process: Any) -> str | None:
    try:
        return pipe.recv()
    except EOFError:
        process.join()
        return f"Its process ended with status {process.exitcode}. If memory ran out, lower --jobs."
    finally:
        process.join()
