"""Hands out the cache's blocks. They are shared by reference count, and found again by the hash of their prefix."""

import hashlib

import numpy as np

BLOCK = 32  # tokens


def block_hash(before: bytes, ids: np.ndarray) -> bytes:
    """Name a block by its tokens and by the hash of the block before it."""
    return hashlib.blake2b(before + ids.tobytes(), digest_size=16).digest()


class BlockManager:
    """Counts who holds each block, and remembers written ones. Blocks are numbered from 1, and 0 stands for none."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.size = 0  # how many have ever been handed out, which is all that needs memory
        self.references = np.zeros(64, np.int32)
        self.hashes: dict[int, bytes] = {0: b""}
        self._by_hash: dict[bytes, int] = {}
        self._empty: list[int] = []
        # Nobody holds these, and they can still be found. Each has the oldest first.
        self._unused: dict[int, None] = {}
        self._awaited: dict[int, None] = {}  # an episode's next turn will want them, so they go last
        self._promised: set[int] = set()  # these will be awaited once their last holder lets go

    @property
    def available(self) -> int:
        return self.capacity - self.size + len(self._empty) + len(self._unused) + len(self._awaited)

    def allocate(self) -> int:
        # Old prefixes are kept, but in no more room than the live ones take.
        if not self._empty and (self.size == self.capacity or 2 * len(self._unused) > self.size):
            idle = self._unused or self._awaited
            del idle[oldest := next(iter(idle))]
            del self._by_hash[self.hashes.pop(oldest)]
            self._empty.append(oldest)
        if not self._empty:
            self.size += 1
            self._empty.append(self.size)
            if self.size == len(self.references):
                self.references = np.pad(self.references, (0, self.size))
        self.references[block := self._empty.pop()] = 1
        return block

    def find(self, ids: np.ndarray) -> list[int]:
        """Return the cached blocks with which these tokens begin."""
        found, name = [], b""
        for start in range(0, len(ids) - BLOCK + 1, BLOCK):
            if (name := block_hash(name, ids[start : start + BLOCK])) not in self._by_hash:
                break
            found.append(self._by_hash[name])
        return found

    def find_part(self, previous: int, ids: np.ndarray) -> tuple[int, int]:
        """Return the part-filled block after `previous` with which these tokens begin, and its length, or zeros."""
        for length in range(min(len(ids), BLOCK - 1), 0, -1) if self._awaited else ():
            if block := self._by_hash.get(block_hash(self.hashes[previous], ids[:length])):
                return block, length
        return 0, 0

    def register(self, block: int, previous: int, ids: np.ndarray) -> None:
        """Let a block be found by the tokens that it holds after the block `previous`."""
        self.hashes[block] = block_hash(self.hashes[previous], ids)
        self._by_hash.setdefault(self.hashes[block], block)

    def is_writable(self, block: int) -> bool:
        """Tell whether a block has one holder, and nobody else can find it."""
        return block not in self.hashes and self.references[block] == 1

    def share(self, blocks: list[int]) -> None:
        self.references[blocks] += 1
        for block in blocks:
            self._unused.pop(block, None)
            self._awaited.pop(block, None)

    def release(self, blocks: list[int], awaited: bool = False) -> None:
        self.references[blocks] -= 1
        self._promised.update(blocks if awaited else ())
        for block in reversed(blocks):  # so that a prefix outlives what follows it
            if self.references[block] == 0:
                if self._by_hash.get(self.hashes.get(block, b"")) == block:
                    (self._awaited if block in self._promised else self._unused)[block] = None
                else:
                    self.hashes.pop(block, None)
                    self._empty.append(block)
                self._promised.discard(block)
