"""Chooses the tokens of each step: one for each decoding sequence, and a chunk of the waiting prompts.

When the cache is full, the youngest sequences give their blocks up and wait to be computed again.
"""

from collections import deque
from dataclasses import dataclass, field

import numpy as np

from offbeat.inference.blocks import BLOCK, BlockManager
from offbeat.inference.sequences import Sequence, SequenceTable
from offbeat.inference.states import SlotManager
from offbeat.models.vision import PictureInputs
from offbeat.samples import Request

MAX_ROWS = 2048


@dataclass(frozen=True)
class Step:
    """A step's tokens lie end to end, sequence by sequence."""

    ids: np.ndarray  # [tokens]
    positions: np.ndarray  # [tokens]
    counts: np.ndarray  # [sequences]: how many tokens each has in this step
    tables: np.ndarray  # [sequences, blocks]
    copies: list[tuple[int, int]]  # blocks to copy first, as (source, target)
    only_decodes: bool = False  # no token reads what another writes in this step
    slots: np.ndarray = field(default_factory=lambda: np.zeros(0))  # [sequences]: where recurrent states lie
    slot_copies: list[tuple[int, int]] = field(default_factory=list)
    pictures: PictureInputs | None = None


class Scheduler:
    def __init__(self, capacity: int, slots: int = 0) -> None:
        """The cache has `capacity` blocks, and for a model with recurrent layers `slots` states."""
        self.blocks, self.slots, self.table = BlockManager(capacity), SlotManager(slots), SequenceTable()
        self.waiting: deque[Sequence] = deque()
        self.max_rows, self.max_prefill = slots or MAX_ROWS, 2048
        self._new_turns: dict[tuple[int, ...], Sequence] = {}  # since the last step, by limit and prompt

    def add(self, key: int, request: Request) -> None:
        first, *others = (Sequence(key, request, index) for index in range(len(request.seeds)))
        if request.cache_key is not None:  # a group's episodes ask one by one, and still share their prompt
            twin = self._new_turns.setdefault((request.max_tokens, *request.prompt_ids), first)
            if twin is not first:
                twin.forks += [first, *others]
                return
        first.forks = others
        self.waiting.append(first)

    def abort(self, key: int) -> None:
        """Drop a request. Other requests that waited on its prompt go back to the queue."""
        self._new_turns.clear()
        for row, sequence in reversed(list(self.table.sequences.items())):
            if any(one.key == key for one in (sequence, *sequence.forks)):
                self.waiting.appendleft(self.finish(row))
        families = [[one for one in (first, *first.forks) if one.key != key] for first in self.waiting]
        self.waiting.clear()
        for first, *others in filter(None, families):
            first.forks = others
            self.waiting.append(first)

    def schedule(self) -> tuple[Step, np.ndarray]:
        """Plan a step, and return it with its sequences' rows."""
        table, copies = self.table, self._extend_tables()
        self._new_turns.clear()
        rows = table.rows
        for row in rows[table.computed[rows] == table.pause[rows]]:
            self._keep_state(row)
            table.pause[row] = table.limit[row]
        counts = np.minimum(self._due(rows), self.max_prefill)
        self._advance(rows, counts)
        budget, admitted = self.max_prefill - int(counts[counts > 1].sum()), []
        taken = sum(1 + len(one.forks) for one in table.sequences.values()) if self.waiting else 0
        while self.waiting and budget > 0 and (row := self._admit(taken, copies)) is not None:
            admitted.append(min(int(self._due(row)), budget))
            self._advance(np.array([row]), np.array(admitted[-1:]))
            budget, taken = budget - admitted[-1], taken + 1 + len(table.sequences[row].forks)
        rows, counts = table.rows, np.concatenate([counts, np.array(admitted, np.int64)])
        ends = table.computed[rows]
        positions = np.arange(counts.sum()) + np.repeat(ends - counts.cumsum(), counts)
        tables = table.blocks[rows, : -(-ends.max() // BLOCK)]
        ids = table.ids[np.repeat(rows, counts), positions]
        only_decodes, slot_copies = not admitted and len(ids) == len(rows), list[tuple[int, int]]()
        if self.slots.capacity:
            table.slot[rows], slot_copies = self.slots.writable(table.slot[rows])
        return Step(ids, positions, counts, tables, copies, only_decodes, table.slot[rows], slot_copies), rows

    def _due(self, rows: np.ndarray | int) -> np.ndarray:
        return np.minimum(self.table.length[rows], self.table.pause[rows]) - self.table.computed[rows]

    def most_blocks(self) -> int:
        """Count the blocks that the cache would need if every running sequence reached its limit."""
        table, total = self.table, self.blocks.size
        for row, sequence in table.sequences.items():
            total += (1 + len(sequence.forks)) * int(
                -(-table.limit[row] // BLOCK) - table.length[row] // BLOCK
            )
        return min(total, self.blocks.capacity)

    def _extend_tables(self) -> list[tuple[int, int]]:
        """Give each running sequence a block of its own for its next token."""
        table, rows, copies = self.table, self.table.rows, {}
        places = table.computed[rows] // BLOCK
        lacking = self.blocks.references[table.blocks[rows, places]] != 1
        lacking &= table.length[rows] - table.computed[rows] == 1  # a prompt got all its blocks at once
        for row, place in zip(rows[lacking].tolist(), places[lacking].tolist(), strict=True):
            while row in table.sequences and self.blocks.references[shared := table.blocks[row, place]] != 1:
                if not self.blocks.available:
                    self.waiting.appendleft(self.finish(next(reversed(table.sequences))))
                    continue
                table.blocks[row, place] = self.blocks.allocate()
                if shared:
                    copies[row] = int(shared), int(table.blocks[row, place])
                    self.blocks.release([shared])
        return list(copies.values())

    def _admit(self, taken: int, copies: list[tuple[int, int]]) -> int | None:
        """Start the first waiting sequence if there is room for it and its forks, beside `taken` others."""
        sequence, blocks = self.waiting[0], self.blocks
        ids = np.array(sequence.request.prompt_ids + sequence.token_ids, np.int64)
        # However small the budget, one sequence always fits.
        longest = -(-(len(sequence.request.prompt_ids) + sequence.request.max_tokens) // BLOCK)
        blocks.capacity = max(blocks.capacity, longest)
        cached = blocks.find(ids[:-1])  # the last token must be computed, for its logits
        part, length = blocks.find_part(cached[-1] if cached else 0, ids[len(cached) * BLOCK : -1])
        slot = common = 0
        if self.slots.capacity:  # keys are of use only as far as a recurrent state was kept with them
            hashes = [blocks.hashes[block] for block in cached + [part] * bool(part)]
            usable, slot = self.slots.longest(hashes)
            common = min(len(cached), len(sequence.request.prompt_ids) // BLOCK)
            if common > usable and self._will_keep(hashes[common - 1]):
                return None
            if usable < len(hashes):
                cached, part, length = cached[:usable], 0, 0
        new = -(-len(ids) // BLOCK) - len(cached)
        # A spare block for each row keeps a new sequence from being put back at once.
        spare = blocks.available - new - int((blocks.references[cached] == 0).sum())
        room = max(min(self.max_rows, spare) - taken, int(not taken))
        if room <= len(sequence.forks) and taken:
            return None
        self.waiting.popleft()
        if rest := sequence.forks[room - 1 :]:
            sequence.forks, rest[0].forks = sequence.forks[: room - 1], rest[1:]
            self.waiting.appendleft(rest[0])
        blocks.share(cached)
        self.slots.share([slot])
        own = [blocks.allocate() for _ in range(new)]
        if part:  # copies come first in a step, so it may already have been handed out again
            copies.append((part, own[0]))
        row = self.table.add(sequence, cached + own, len(cached) * BLOCK + length, slot)
        if common > len(cached):  # two prompts part here, as after a system message, and so may more
            self.table.pause[row] = common * BLOCK
        return row

    def _will_keep(self, name: bytes) -> bool:
        """Tell whether a running sequence has just reached the state after the block `name`, and will keep it."""
        table, rows = self.table, self.table.rows
        return name in map(self._last_hash, rows[table.computed[rows] == table.pause[rows]])

    def _last_hash(self, row: int) -> bytes | None:
        return self.blocks.hashes.get(self.table.blocks[row, (self.table.computed[row] - 1) // BLOCK])

    def _keep_state(self, row: int) -> None:
        if (slot := int(self.table.slot[row])) and (name := self._last_hash(row)):
            self.slots.keep(slot, name)

    def _advance(self, rows: np.ndarray, counts: np.ndarray) -> None:
        """Count tokens as computed. Each layer writes before it reads, so this very step can reuse them."""
        table = self.table
        first, last = table.computed[rows] // BLOCK, (table.computed[rows] + counts) // BLOCK
        table.computed[rows] += counts
        for index in np.flatnonzero(last > first):
            blocks, ids = table.blocks[rows[index]].tolist(), table.ids[rows[index]].reshape(-1, BLOCK)
            for place in range(first[index], last[index]):
                self.blocks.register(blocks[place], blocks[place - 1] if place else 0, ids[place])

    def fork(self, row: int) -> list[int]:
        """Start the other seeds of a prompt that has been computed, on the same blocks and state."""
        sequence, blocks, rows = self.table.sequences[row], self.table.blocks_of(row), []
        slot = int(self.table.slot[row])
        for other in sequence.forks:
            self.blocks.share(blocks)
            self.slots.share([slot])
            rows.append(self.table.add(other, blocks, int(self.table.computed[row]), slot))
        sequence.forks, self.table.has_forks[row] = [], False
        return rows

    def retire(self, row: int) -> Sequence:
        """Take out a sequence that has ended. All that a turn computed stays, for the next turn to find."""
        table, blocks = self.table, self.table.blocks_of(row)
        if table.sequences[row].request.cache_key is None:
            return self.finish(row)
        place, length = divmod(int(table.computed[row]), BLOCK)
        if length and self.blocks.references[blocks[place]] == 1:
            ids = table.ids[row, place * BLOCK : place * BLOCK + length]
            self.blocks.register(blocks[place], blocks[place - 1] if place else 0, ids)
        self._keep_state(row)
        return self.finish(row, awaited=True)

    def finish(self, row: int, awaited: bool = False) -> Sequence:
        self.blocks.release(self.table.blocks_of(row), awaited)
        self.slots.release([int(self.table.slot[row])], awaited)
        return self.table.remove(row)

    def forget_cache(self) -> None:
        """Empty the cache. Running sequences keep their tokens, and wait to be computed again."""
        self.waiting.extendleft(self.finish(row) for row in reversed(list(self.table.sequences)))
        self.blocks, self.table = BlockManager(self.blocks.capacity), SequenceTable()
        self.slots = SlotManager(self.slots.capacity)
