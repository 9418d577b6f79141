"""This module reads the score in a judge's reply, which may also quote the response that it grades."""

import json
import re

from offbeat.chat.thinking import after_thinking
from offbeat.records import Trajectory

_NUMBER = r"\d{1,13}(?:\.\d+)?|\.\d+"
_VALUE = (
    rf"(?P<value>yes\b|no\b|[-+]?(?>{_NUMBER}))"
    rf"(?: ?(?P<percent>%|percent\b)| ?\(?(?:/|(?:out )?of) ?(?P<top>(?=[0.]*[1-9])(?>{_NUMBER}))\)?)?+"
)
_LABEL = r"(?:score|verdict|rating|grade)(?: ?\([^()\n]{0,20}\))? ?(?:[:=]|is:?|(?=\n))\s*+"
# A verdict starts a line or a sentence. What follows it on its line is a remark, and no second number.
_LABELLED = re.compile(
    rf"(?:^[ +•-]*+(?:\d\. )?|(?<=[.!,] )|(?<=\w>))(?:(?:the|my|final|overall|total)[ _]){{0,2}}{_LABEL}{_VALUE}"
    r"(?: points?| stars?)?(?=[.,!]? ?(?:$|</)|(?:[.,;!] | [-–—] | ?\(| because )(?!\d|or\b))",
    re.IGNORECASE | re.MULTILINE,
)
_CLAIMED = re.compile(_LABEL + _VALUE, re.IGNORECASE)
_BARE = re.compile(rf"{_VALUE}\.?", re.IGNORECASE)


def read_verdict(reply: str, trajectory: Trajectory) -> float | None:
    """Returns the judge's own score, or None: "Score: 8 out of 10", "85%" and "yes" give 0.8, 0.85 and 1."""
    messages = trajectory.replies if trajectory.env else []
    response = "\n".join(
        [*(json.dumps(one, default=str).replace("\\n", "\n") for one in messages), trajectory.text]
    )
    # Tags of thinking that the judge may have copied from the response do not show where its own thinking is.
    text = _plain(after_thinking(reply) if after_thinking(response) == response else reply)
    if not (verdicts := list(_LABELLED.finditer(text))):
        return _bare_verdict(_plain(after_thinking(reply)), trajectory)
    last = verdicts[-1]
    if (score := _score(last)) <= 0 or score not in map(_score, _CLAIMED.finditer(_plain(response))):
        return score
    # The response awards itself this very score, so the judge may only be quoting it.
    if (lowest := min(map(_score, verdicts))) < score:
        return lowest
    is_introduced = text[: last.start()].rstrip().endswith(":")
    is_quoted = (
        is_introduced or text[last.end() :].strip(". ") or text.endswith(_plain(trajectory.text) or "\0")
    )
    return None if is_quoted else score


def _bare_verdict(text: str, trajectory: Trajectory) -> float | None:
    """Reads a last line that is only a value, unless the judge is giving the task's answer or quoting the response."""
    before, _, line = (part.strip() for part in text.rpartition("\n"))
    if not (found := _BARE.fullmatch(line)):
        return None
    score, own = _score(found), _plain(trajectory.text)
    if not before:
        return score
    if before.endswith((":", "=", " is", " be")) or (score > 0 and "\n" in own and text.endswith(own)):
        return None
    is_answer = line.rstrip(".") in (trajectory.problem.answer, own.rpartition("\n")[2])
    return score if 0 <= score <= 1 or (before.endswith((".", "!")) and not is_answer) else None


def _plain(text: str) -> str:
    """Drops the marks of Markdown, LaTeX and JSON: `### **Score:** $\\boxed{1}$` gives `Score: 1`."""
    bare = re.sub(r'\\(?:boxed|text(?:bf)?|[()\[\]]|(?=%))|[*`"{}$#\[\]]|\b_+|(?<!_)_++\b', "", text)
    return "\n".join(" ".join(line.split()) for line in bare.replace("−", "-").splitlines()).strip()


def _score(verdict: re.Match[str]) -> float:
    value = float({"yes": 1, "no": 0}.get(verdict["value"].lower(), verdict["value"]))
    return value / (100 if verdict["percent"] else float(verdict["top"] or 1))
