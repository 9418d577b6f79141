"""Plays a group of episodes side by side, has them scored, and cleans up after them."""

import contextlib
import dataclasses
import functools
import logging
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait

from offbeat.config import Config
from offbeat.errors import InputError
from offbeat.records import Attempt, Completion, Group, Message, Outcome, Problem, Prompt
from offbeat.rollouts.agents.chat import Chat
from offbeat.rollouts.agents.task import Task
from offbeat.rollouts.agents.trajectory import Trajectory
from offbeat.rollouts.agents.worlds import Change, Game, Tools, ToolWatch, TurnTaking, World
from offbeat.rollouts.runner import Episode, Grade, Wait, call
from offbeat.rollouts.single_turn import Replay, Scored
from offbeat.samples import Request
from offbeat.seeds import derive_seed
from offbeat.usercode import Caller, CallFailed, users_code

log = logging.getLogger("offbeat")

_CLOSING_SECONDS = 10  # for the environments that are still open when a run stops


class MultiTurn:
    def __init__(
        self,
        config: Config,
        chat: Chat,
        make_world: Callable[[Caller, int], World],
        keep_for_rewards: bool,
    ) -> None:
        """With `keep_for_rewards`, an environment is closed only once its episode has been scored."""
        self.limits, self.chat, self.make_world = config.rollout, chat, make_world
        self.keep_for_rewards = keep_for_rewards
        self._open: set[World] = set()
        self._free, self._queue = config.rollout.concurrency, deque[Future[None]]()
        self._warned = False
        # An agent has a thread for each episode, and its limit is on its silences.
        threads = self.limits.concurrency if config.agent else self.limits.tool_threads
        self._threads = threading.Semaphore(threads) if config.agent or threads > 1 else None
        self._seconds = math.inf if config.agent else self.limits.tool_timeout

    def play(
        self,
        prompt: Prompt,
        request: Request,
        step: int,
        evaluating: bool = False,
        replay: Replay | None = None,
    ) -> Episode[Scored]:
        start = (
            replay.seed if replay else derive_seed(request.seeds[0], "start")
        )  # the same for the whole group
        worlds = [self._world(start) for _ in request.seeds]
        own = [dataclasses.replace(request, seeds=[seed], cache_key=start) for seed in request.seeds]
        trajectories = [Trajectory(self.chat, prompt.problem, one, self.limits) for one in own]
        change = replay.change if replay else None

        def make_room(worlds: list[World], attempts: list[Attempt]) -> Episode[None]:
            """Has rewards read these environments now, if other episodes wait for their places."""
            if self._queue and self._open.intersection(worlds):
                yield Grade(attempts, step, evaluating, ahead=True)
                yield list(map(self._close, worlds))

        def episode(world: World, trajectory: Trajectory) -> Episode[Attempt]:
            attempt = yield from self._episode(world, trajectory, change)
            if len(worlds) > self.limits.concurrency:  # the whole group can never be open at once
                yield from make_room([world], [attempt])
            return attempt

        attempts = yield list(map(episode, worlds, trajectories))
        yield from make_room(worlds, attempts)
        scores, logged = yield Grade(attempts, step, evaluating)
        yield list(map(self._close, worlds))
        completions = [
            Completion(sample, attempt.text, score, transcript)
            for trajectory, attempt, score in zip(trajectories, attempts, scores, strict=True)
            for sample, transcript in [trajectory.finished(start)]
        ]
        return Group(prompt, completions), logged

    def _world(self, seed: int) -> World:
        return self.make_world(Caller(self._seconds, seed, self._threads), seed)

    def _episode(self, world: World, trajectory: Trajectory, change: Change | None) -> Episode[Attempt]:
        yield from self._take_place()
        self._open.add(world)
        try:
            yield from world.run(trajectory, change)
            failure = None
        except (CallFailed, InputError) as error:  # the template may refuse what that code gave
            failure, trajectory.stop_reason = str(error), world.limit or "error"
        ids = [token for row in trajectory.rows for token in row.token_ids]
        outcome = Outcome(
            _ending_with(trajectory.messages, world.final_text),
            ids,
            world.name,
            world.reward,
            world.reward_is_final,
            failure,
            world.environment,
            trajectory.rows[0].prompt_ids if trajectory.rows else [],
            trajectory.turns,
            world.limit,
            world.final_text,
        )
        if failure or not self.keep_for_rewards or world.environment is None:
            yield from self._close(world)
        if world.final_text is not None:
            return Attempt(trajectory.problem, world.final_text, outcome=outcome)
        last = trajectory.last_turn
        return Attempt(
            trajectory.problem,
            self.chat.codec.text(last),
            last.token_ids,
            outcome,
            trajectory.last_prompt_ids,
        )

    def _take_place(self) -> Episode[None]:
        self._free -= 1
        if self._free < 0:
            self._queue.append(turn := Future[None]())
            yield Wait(turn)

    def _leave_place(self) -> None:
        self._free += 1
        if self._queue:
            self._queue.popleft().set_result(None)

    def _close(self, world: World) -> Episode[None]:
        if world not in self._open:
            return
        try:
            if hasattr(world.environment, "close"):
                yield from call(world.caller, "close", world.close_environment)
        except CallFailed as error:
            if not self._warned:
                log.warning("%s: %s. The episode keeps its reward.", world.name, error)
            self._warned = True
        world.caller.close()
        self._open.discard(world)
        self._leave_place()

    def abandon(self) -> None:
        """Close the environments of the episodes that will never end, since the run has stopped."""
        with users_code():
            closing = [
                world.caller.submit("close", world.close_environment)
                for world in self._open
                if hasattr(world.environment, "close")
            ]
            give_up = time.monotonic() + _CLOSING_SECONDS
            for one in closing:
                if one.runs_here and time.monotonic() < give_up:
                    one.run_here()
            wait(closing, give_up - time.monotonic())
        for world in self._open:
            world.caller.close()
        self._open, self._free = set(), self.limits.concurrency
        self._queue.clear()

    def first_prompt(self, problem: Problem) -> Episode[list[int]]:
        """Reset one environment, and return the ids that the model would see. An agent writes its own prompts."""
        world = self._world(0)
        if not isinstance(world, TurnTaking):
            return []
        self._open.add(world)
        yield from world.open(
            trajectory := Trajectory(self.chat, problem, Request([], [0], 1, 1.0), self.limits), None
        )
        return trajectory.row.prompt_ids


def _ending_with(messages: list[Message], text: str | None) -> list[Message]:
    """Make the text that an agent returned the last message, which is where rewards look for the answer."""
    if text is None:
        return messages
    last = messages[-1] if messages else {}
    if last.get("role") == "assistant" and last["content"].strip() == text.strip():
        return [*messages[:-1], last | {"content": text}]
    return [*messages, {"role": "assistant", "content": text}]


@contextlib.contextmanager
def multi_turn(config: Config, task: Task, chat: Chat, keep_for_rewards: bool) -> Iterator[MultiTurn]:
    with contextlib.ExitStack() as stack:
        make_world: Callable[..., World] = (
            functools.partial(Game, task) if task.gym else functools.partial(Tools, task, watch=ToolWatch())
        )
        if task.agent:
            from offbeat.rollouts.agents.endpoint import Endpoint
            from offbeat.rollouts.agents.program import Program

            make_world = functools.partial(
                Program, task, endpoint=stack.enter_context(Endpoint(str(config.model)).serving())
            )
        player = MultiTurn(config, chat, make_world, keep_for_rewards)
        stack.callback(player.abandon)
        yield player
