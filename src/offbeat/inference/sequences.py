"""Keeps the running sequences as rows of arrays, so that a step touches no Python object for each token.

Sequences that have the same prompt and settings, and have drawn the same tokens, form a branch and share one row.
"""

import dataclasses
import functools
from dataclasses import dataclass, field

import numpy as np

from offbeat.inference.blocks import BLOCK
from offbeat.inference.sampling import uniforms_of
from offbeat.models.grammars import Matcher
from offbeat.samples import Request, Sample, TopLogprobs


@dataclass(eq=False)
class Sequence:
    """A sequence is one seed of a request. Whichever row it shares, it draws with its own random numbers."""

    key: int
    request: Request
    index: int  # of its seed

    @functools.cached_property
    def uniforms(self) -> np.ndarray:
        return uniforms_of(self.request.seeds[self.index], self.request.max_tokens, self.request.resumed)


@dataclass(eq=False)
class Branch:
    """A branch holds the sequences that agree so far, and what they have drawn."""

    sequences: list[Sequence]
    origin: tuple  # requests with equal origins differ only in their seeds
    token_ids: list[int] = field(default_factory=list)  # while it runs, the table has the newest of these two
    logprobs: list[float] = field(default_factory=list)
    candidates: list[list[int]] = field(default_factory=list)  # under a `top_k`
    top_logprobs: list[TopLogprobs] = field(default_factory=list)
    matcher: Matcher | None = None  # under a grammar; a copy of the branch makes its own

    @classmethod
    def of(cls, key: int, request: Request) -> "Branch":
        settings = dataclasses.replace(request, prompt_ids=None, seeds=None, cache_key=None)  # type: ignore[arg-type]
        origin = tuple(request.prompt_ids), settings, request.cache_key is None
        return cls([Sequence(key, request, index) for index in range(len(request.seeds))], origin)

    @property
    def request(self) -> Request:
        return self.sequences[0].request

    def copy_for(self, sequences: list[Sequence], tokens: int | None = None) -> "Branch":
        """Give other sequences a branch of their own, which has drawn the first `tokens` of this one's, or all."""
        drawn = self.token_ids, self.logprobs, self.candidates, self.top_logprobs
        return Branch(sequences, self.origin, *(part[:tokens] for part in drawn))  # type: ignore[arg-type]

    def sample(self, truncated: bool) -> Sample:
        own = self.copy_for([])
        return Sample(
            own.token_ids,
            own.logprobs,
            truncated,
            candidates=own.candidates or None,
            top_logprobs=own.top_logprobs or None,
        )


class BranchTable:
    def __init__(self) -> None:
        self.branches: dict[int, Branch] = {}  # by row, oldest first
        self._free: list[int] = []
        # These are [rows, positions], counted from the start of the prompt.
        self.ids = np.zeros((0, 0), np.int64)  # a picture's placeholders hold its hash
        self.logprobs = np.zeros((0, 0), np.float32)
        self.uniforms = np.zeros((0, 0), np.float32)  # of each row's first sequence
        self.blocks = np.zeros((0, 0), np.int32)  # each row's block table
        # These are [rows]: the tokens that exist, those in the cache, and the most that there may be.
        self.length, self.computed, self.limit = np.zeros((3, 0), np.int64)
        self.size, self.origin = np.zeros((2, 0), np.int64)  # its number of sequences, and its origin's hash
        # Only recurrent layers need these: the slot of each row's state, and a position at which to keep it.
        self.slot, self.pause = np.zeros((2, 0), np.int64)
        self.temperature, self.has_stop = np.zeros(0, np.float32), np.zeros(0, bool)

    @property
    def rows(self) -> np.ndarray:
        return np.fromiter(self.branches, np.int64, len(self.branches))

    def add(self, branch: Branch, blocks: list[int], computed: int, slot: int) -> int:
        request = branch.request
        start, ids = len(request.prompt_ids), request.prompt_ids + branch.token_ids
        limit = start + request.max_tokens
        self._make_room(limit)
        self.branches[row := self._free.pop()] = branch
        self.ids[row, : len(ids)], self.logprobs[row, start : len(ids)] = ids, branch.logprobs
        self.blocks[row, : len(blocks)] = blocks
        self.length[row], self.computed[row], self.limit[row] = len(ids), computed, limit
        self.slot[row], self.pause[row], self.origin[row] = slot, limit, hash(branch.origin)
        self.temperature[row], self.has_stop[row] = request.temperature, bool(request.stop)
        self.seat(row, branch.sequences)
        return row

    def seat(self, row: int, sequences: list[Sequence]) -> None:
        """Say which sequences share a row from now on."""
        self.branches[row].sequences, self.size[row] = sequences, len(sequences)
        self.uniforms[row, len(sequences[0].request.prompt_ids) : self.limit[row]] = sequences[0].uniforms

    def next_uniforms(self, rows: np.ndarray) -> np.ndarray:
        """Give the random number for the next token of each of these rows' sequences, row after row."""
        sizes = self.size[rows]
        uniforms, ends = np.repeat(self.uniforms[rows, self.length[rows]], sizes), sizes.cumsum()
        for row, end in zip(rows[sizes > 1].tolist(), ends[sizes > 1].tolist(), strict=True):
            branch = self.branches[row]
            at = int(self.length[row]) - len(branch.request.prompt_ids)
            uniforms[end - len(branch.sequences) : end] = [one.uniforms[at] for one in branch.sequences]
        return uniforms

    def rows_from(self, origin: tuple) -> list[int]:
        rows = np.flatnonzero((self.origin == hash(origin)) & (self.size > 0)).tolist()
        return [row for row in rows if self.branches[row].origin == origin]

    def blocks_of(self, row: int) -> list[int]:
        return self.blocks[row][self.blocks[row] > 0].tolist()

    def read(self, row: int) -> Branch:
        """Return a row's branch, with its tokens brought up to date."""
        branch = self.branches[row]
        drawn = slice(len(branch.request.prompt_ids), self.length[row])
        branch.token_ids, branch.logprobs = self.ids[row, drawn].tolist(), self.logprobs[row, drawn].tolist()
        return branch

    def remove(self, row: int) -> Branch:
        branch = self.read(row)
        del self.branches[row]
        self.blocks[row] = self.size[row] = 0
        self._free.append(row)
        return branch

    def _make_room(self, limit: int) -> None:
        rows, width = self.ids.shape
        more, wider = 0 if self._free else max(rows, 32), max(-(-limit // (4 * BLOCK)) * 4 * BLOCK - width, 0)
        if more or wider:
            for name, array in list(vars(self).items()):
                if isinstance(array, np.ndarray):
                    columns = wider // BLOCK if name == "blocks" else wider
                    setattr(self, name, np.pad(array, ((0, more), (0, columns))[: array.ndim]))
            self._free += range(rows, rows + more)
