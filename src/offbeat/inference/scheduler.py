"""Chooses the tokens of each step: one for each decoding row, and a chunk of the waiting prompts.

Sequences share a row until their draws differ. When the cache is full, the youngest rows give their blocks up and
wait to be computed again.
"""

from collections import defaultdict, deque
from dataclasses import dataclass, field

import numpy as np

from offbeat.inference.blocks import BLOCK, BlockManager
from offbeat.inference.sampling import surely_drawn
from offbeat.inference.sequences import Branch, BranchTable, Sequence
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
        self.blocks, self.slots, self.table = BlockManager(capacity), SlotManager(slots), BranchTable()
        self.waiting: deque[Branch] = deque()
        self.max_rows, self.max_prefill = slots or MAX_ROWS, 2048
        self._unstarted: dict[tuple, Branch] = {}  # the waiting branches that have drawn nothing, by origin

    def add(self, key: int, request: Request) -> None:
        """Take a request. A group's episodes ask one by one, so it may have twins that wait or already run."""
        branch = Branch.of(key, request)
        if twin := self._unstarted.get(branch.origin):
            twin.sequences += branch.sequences
        elif not self._catch_up(branch):
            self._unstarted[branch.origin] = branch
            self.waiting.append(branch)

    def _catch_up(self, late: Branch) -> bool:
        """Give a new branch the tokens of a running twin, as far as it is sure to draw them too.

        If those are all, it joins the twin's row. Otherwise it starts from the twin's cache.
        """
        table = self.table
        if not (rows := table.rows_from(late.origin)) or len(late.sequences) > self._room(0):
            return False
        uniforms, options = np.stack([one.uniforms for one in late.sequences]), []
        for row in rows:
            logprobs = table.logprobs[row, len(late.request.prompt_ids) : table.length[row]]
            sure = surely_drawn(logprobs, late.request.temperature, uniforms[:, : len(logprobs)]).all(0)
            if sure.all():
                table.seat(row, table.branches[row].sequences + late.sequences)
                return True
            options.append((int(sure.argmin()), row))
        tokens, row = max(options)
        computed = (
            len(late.request.prompt_ids) + tokens - 1
        )  # the last token is computed again, for its logits
        if self.slots.capacity or computed > table.computed[row]:  # a recurrent state cannot be wound back
            return False
        self._fork(row, table.read(row).copy_for(late.sequences, tokens), computed)
        return True

    def part(self, rows: np.ndarray, tokens: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Split the rows whose sequences drew different tokens. Return all rows, and where each one's token is."""
        table, sizes = self.table, self.table.size[rows]
        firsts, forks, places = sizes.cumsum() - sizes, [], []
        differs = tokens != np.repeat(tokens[firsts], sizes)
        for index in np.unique(np.repeat(np.arange(len(rows)), sizes)[differs]):
            branch, by_token = (
                table.read(row := int(rows[index])),
                defaultdict[int, dict[int, Sequence]](dict),
            )
            for place, sequence in enumerate(branch.sequences, int(firsts[index])):
                by_token[tokens[place]][place] = sequence
            staying, *leaving = by_token.values()
            table.seat(row, list(staying.values()))
            for alike in leaving:
                forks.append(self._fork(row, branch.copy_for(list(alike.values())), int(table.computed[row])))
                places.append(min(alike))
        return np.r_[rows, forks].astype(np.int64), np.r_[firsts, places].astype(np.int64)

    def _fork(self, row: int, branch: Branch, computed: int) -> int:
        """Start a branch on a row's state and first `computed` tokens. Whichever writes first takes a copy."""
        blocks, slot = self.table.blocks_of(row)[: -(-computed // BLOCK)], int(self.table.slot[row])
        self.blocks.share(blocks)
        self.slots.share([slot])
        return self.table.add(branch, blocks, computed, slot)

    def abort(self, key: int) -> None:
        """Drop a request's sequences. Those that shared a row with them go on in it."""
        for row, branch in list(self.table.branches.items()):
            if not (others := [one for one in branch.sequences if one.key != key]):
                self.finish(row)
            elif len(others) < len(branch.sequences):
                self.table.seat(row, others)
        for branch in self.waiting:
            branch.sequences = [one for one in branch.sequences if one.key != key]
        self.waiting = deque(branch for branch in self.waiting if branch.sequences)
        self._unstarted = {origin: branch for origin, branch in self._unstarted.items() if branch.sequences}

    def take_waiting(self) -> deque[Branch]:
        waiting, self.waiting, self._unstarted = self.waiting, deque(), {}
        return waiting

    def schedule(self) -> tuple[Step, np.ndarray]:
        """Plan a step, and return it with its rows."""
        table, copies = self.table, self._extend_tables()
        rows = table.rows
        for row in rows[table.computed[rows] == table.pause[rows]]:
            self._keep_state(row)
            table.pause[row] = table.limit[row]
        counts = np.minimum(self._due(rows), self.max_prefill)
        self._advance(rows, counts)
        budget, admitted = self.max_prefill - int(counts[counts > 1].sum()), []
        while self.waiting and budget > 0 and (row := self._admit(copies)) is not None:
            admitted.append(min(int(self._due(row)), budget))
            self._advance(np.array([row]), np.array(admitted[-1:]))
            budget -= admitted[-1]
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
        """Count the blocks that the cache would need if every sequence reached its limit."""
        table = self.table
        running = table.size * (-(-table.limit // BLOCK) - table.length // BLOCK)
        waiting = sum(
            len(one.request.prompt_ids) // BLOCK + len(one.sequences) * (one.request.max_tokens // BLOCK + 2)
            for one in self.waiting
        )
        return min(self.blocks.size + int(running.sum()) + waiting, self.blocks.capacity)

    def _extend_tables(self) -> list[tuple[int, int]]:
        """Give each running row a block of its own for its next token."""
        table, blocks, rows, copies = self.table, self.blocks, self.table.rows, {}
        rows = rows[table.length[rows] - table.computed[rows] == 1]  # a prompt got all its blocks at once
        places = table.computed[rows] // BLOCK
        for row, place, block in np.stack([rows, places, table.blocks[rows, places]], 1).tolist():
            while row in table.branches and not blocks.is_writable(block):
                if not blocks.available:
                    self.waiting.appendleft(self.finish(next(reversed(table.branches))))
                    continue
                table.blocks[row, place] = own = blocks.allocate()
                if block:
                    copies[row] = block, own
                    blocks.release([block])
                break
        return list(copies.values())

    def _room(self, blocks: int) -> int:
        """Count the sequences that could start, if they took this many blocks between them.

        Each is counted as a row with a spare block, so that it can part from the others and not be put back at once.
        """
        return min(self.max_rows, self.blocks.available - blocks) - int(self.table.size.sum())

    def _admit(self, copies: list[tuple[int, int]]) -> int | None:
        """Start the first waiting branch if there is room for it, or in an empty table as much of it as fits."""
        branch, blocks, request = self.waiting[0], self.blocks, self.waiting[0].request
        ids = np.array(request.prompt_ids + branch.token_ids, np.int64)
        # However small the budget, one sequence always fits.
        blocks.capacity = max(blocks.capacity, -(-(len(request.prompt_ids) + request.max_tokens) // BLOCK))
        cached = blocks.find(ids[:-1])  # the last token must be computed, for its logits
        part, length = blocks.find_part(cached[-1] if cached else 0, ids[len(cached) * BLOCK : -1])
        slot = common = 0
        if self.slots.capacity:  # keys are of use only as far as a recurrent state was kept with them
            hashes = [blocks.hashes[block] for block in cached + [part] * bool(part)]
            usable, slot = self.slots.longest(hashes)
            common = min(len(cached), len(request.prompt_ids) // BLOCK)
            if common > usable and self._will_keep(hashes[common - 1]):
                return None
            if usable < len(hashes):
                cached, part, length = cached[:usable], 0, 0
        new = -(-len(ids) // BLOCK) - len(cached)
        room = self._room(new + int((blocks.references[cached] == 0).sum()))
        if room < len(branch.sequences) and self.table.branches:
            return None
        if rest := branch.sequences[max(room, 1) :]:
            branch, self.waiting[0].sequences = branch.copy_for(branch.sequences[: max(room, 1)]), rest
        elif self._unstarted.get(self.waiting.popleft().origin) is branch:
            del self._unstarted[branch.origin]
        blocks.share(cached)
        self.slots.share([slot])
        own = [blocks.allocate() for _ in range(new)]
        if part:  # copies come first in a step, so it may already have been handed out again
            copies.append((part, own[0]))
        row = self.table.add(branch, cached + own, len(cached) * BLOCK + length, slot)
        if common > len(cached):  # two prompts part here, as after a system message, and so may more
            self.table.pause[row] = common * BLOCK
        return row

    def _will_keep(self, name: bytes) -> bool:
        """Tell whether a running row has just reached the state after the block `name`, and will keep it."""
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

    def retire(self, row: int) -> Branch:
        """Take out a row that has ended. All that a turn computed stays, for the next turn to find."""
        table, blocks = self.table, self.table.blocks_of(row)
        if table.branches[row].request.cache_key is None:
            return self.finish(row)
        place, length = divmod(int(table.computed[row]), BLOCK)
        if length:
            ids = table.ids[row, place * BLOCK : place * BLOCK + length]
            self.blocks.register(blocks[place], blocks[place - 1] if place else 0, ids)
        self._keep_state(row)
        return self.finish(row, awaited=True)

    def finish(self, row: int, awaited: bool = False) -> Branch:
        self.blocks.release(self.table.blocks_of(row), awaited)
        self.slots.release([int(self.table.slot[row])], awaited)
        return self.table.remove(row)

    def forget_cache(self) -> None:
        """Empty the cache. Running sequences keep their tokens, and wait to be computed again."""
        self.waiting.extendleft(self.finish(row) for row in reversed(list(self.table.branches)))
        self.blocks, self.table = BlockManager(self.blocks.capacity), BranchTable()
        self.slots = SlotManager(self.slots.capacity)
