"""This process compares answers. It reads a JSON request per line, and writes a JSON reply per line.

sympy can spend minutes inside one C call, where no Python handler runs. So the limit is a kernel timer that
kills the process, and needs no help from the trainer, which may itself have been killed. To make a death
cheap, this process only imports and warms the parser; a forked child does the work and is replaced.
"""

import json
import logging
import os
import signal
import sys
from typing import BinaryIO

from offbeat.rewards.maths.comparison import is_right
from offbeat.rewards.maths.latex import forbid_eval, parse
from offbeat.rewards.maths.pool import CPU_SECONDS, READY
from offbeat.rewards.maths.symbolic import TooLarge

# The parser builds its tables on first use, which should not count against an answer's time.
_WARM_UP = [r"\frac{-1+\sqrt{5}}{2}x^{2}-3.5\pi", r"2(a_{1}+b)^{n-1}\cdot\sin(t)/\log_{2}3"]


def main() -> None:
    replies = os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(2, 1)  # whatever a library prints must not pass for a reply
    logging.disable()
    forbid_eval()
    for text in _WARM_UP:
        parse(text)
    _reply(replies, READY)
    while True:
        if (child := os.fork()) == 0:
            _serve(replies)
            os._exit(0)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        if status >= 0:
            return
        late = status == -signal.SIGPROF
        _reply(replies, [False, f"grading took over {CPU_SECONDS:g} s" if late else "grading crashed"])


def _serve(replies: BinaryIO) -> None:
    """Answers requests until the input closes, which it also does when the trainer dies."""
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    for line in sys.stdin.buffer:
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)  # CPU time, so that a busy machine grades the same
        verdict = _compare(*json.loads(line))
        signal.setitimer(signal.ITIMER_PROF, 0)
        _reply(replies, verdict)


def _compare(answers: list[str], gold: str) -> tuple[bool, str | None]:
    try:
        return is_right(answers, gold), None
    except (TooLarge, MemoryError, RecursionError, OverflowError):
        return False, "the value is too large to grade"
    except Exception as error:  # sympy raises all kinds on nonsense
        return False, f"the answer could not be compared ({type(error).__name__})"


def _reply(replies: BinaryIO, value: object) -> None:
    replies.write(json.dumps(value).encode() + b"\n")


if __name__ == "__main__":
    main()
