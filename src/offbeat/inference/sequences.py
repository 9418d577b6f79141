"""Keeps the running sequences as rows of arrays, so that a step touches no Python object for each token."""

from dataclasses import dataclass, field

import numpy as np

from offbeat.inference.blocks import BLOCK
from offbeat.inference.sampling import uniforms_of
from offbeat.samples import Request, TopLogprobs


@dataclass(eq=False)
class Sequence:
    """A sequence is one seed of a request. Its tokens are written here whenever it leaves the table."""

    key: int
    request: Request
    index: int  # of its seed
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    candidates: list[list[int]] = field(default_factory=list)  # under a `top_k`; these are always up to date
    top_logprobs: list[TopLogprobs] = field(default_factory=list)  # and so are these
    forks: list["Sequence"] = field(default_factory=list)  # the other seeds, until the prompt is computed


class SequenceTable:
    def __init__(self) -> None:
        self.sequences: dict[int, Sequence] = {}  # by row, oldest first
        self._free: list[int] = []
        # These are [rows, positions], counted from the start of the prompt.
        self.ids = np.zeros((0, 0), np.int64)  # a picture's placeholders hold its hash
        self.logprobs, self.uniforms = np.zeros((2, 0, 0), np.float32)
        self.blocks = np.zeros((0, 0), np.int32)  # each row's block table
        # These are [rows]: the tokens that exist, those in the cache, and the most that there may be.
        self.length, self.computed, self.limit = np.zeros((3, 0), np.int64)
        # Only recurrent layers need these: the slot of each row's state, and a position at which to keep it.
        self.slot, self.pause = np.zeros((2, 0), np.int64)
        self.temperature = np.zeros(0, np.float32)
        self.has_stop, self.has_forks = np.zeros((2, 0), bool)

    @property
    def rows(self) -> np.ndarray:
        return np.fromiter(self.sequences, np.int64, len(self.sequences))

    def add(self, sequence: Sequence, blocks: list[int], computed: int, slot: int) -> int:
        request = sequence.request
        start, ids = len(request.prompt_ids), request.prompt_ids + sequence.token_ids
        limit = start + request.max_tokens
        self._make_room(limit)
        self.sequences[row := self._free.pop()] = sequence
        self.ids[row, : len(ids)], self.logprobs[row, start : len(ids)] = ids, sequence.logprobs
        self.uniforms[row, start:limit] = uniforms_of(request.seeds[sequence.index], request.max_tokens)
        self.blocks[row, : len(blocks)] = blocks
        self.length[row], self.computed[row], self.limit[row] = len(ids), computed, limit
        self.slot[row], self.pause[row] = slot, limit
        self.temperature[row], self.has_stop[row] = request.temperature, bool(request.stop)
        self.has_forks[row] = bool(sequence.forks)
        return row

    def blocks_of(self, row: int) -> list[int]:
        return self.blocks[row][self.blocks[row] > 0].tolist()

    def remove(self, row: int) -> Sequence:
        sequence = self.sequences.pop(row)
        drawn = slice(len(sequence.request.prompt_ids), self.length[row])
        sequence.token_ids = self.ids[row, drawn].tolist()
        sequence.logprobs = self.logprobs[row, drawn].tolist()
        self.blocks[row] = 0
        self._free.append(row)
        return sequence

    def _make_room(self, limit: int) -> None:
        rows, width = self.ids.shape
        more, wider = 0 if self._free else max(rows, 32), max(-(-limit // (4 * BLOCK)) * 4 * BLOCK - width, 0)
        if more or wider:
            for name in ("ids", "logprobs", "uniforms", "blocks"):
                columns = wider // BLOCK if name == "blocks" else wider
                setattr(self, name, np.pad(getattr(self, name), ((0, more), (0, columns))))
            for name in (
                "length",
                "computed",
                "limit",
                "slot",
                "pause",
                "temperature",
                "has_stop",
                "has_forks",
            ):
                setattr(self, name, np.pad(getattr(self, name), (0, more)))
            self._free += range(rows, rows + more)
