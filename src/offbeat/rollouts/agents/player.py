"""Plays a group of episodes side by side, has them scored, and cleans up after them."""

import asyncio
import concurrent.futures
import contextlib
import dataclasses
import functools
import logging
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future

from offbeat.config import Config
from offbeat.errors import InputError
from offbeat.records import Attempt, Completion, Group, Message, Outcome, Problem, Prompt
from offbeat.rollouts.agents.chat import Chat
from offbeat.rollouts.agents.draws import separate_draws
from offbeat.rollouts.agents.task import Task
from offbeat.rollouts.agents.threads import CallFailed, EpisodeThread, background_loop
from offbeat.rollouts.agents.trajectory import Trajectory
from offbeat.rollouts.agents.worlds import Change, Game, Tools, ToolWatch, TurnTaking, World
from offbeat.rollouts.runner import Episode, Grade, Wait
from offbeat.rollouts.single_turn import Replay, Scored
from offbeat.samples import Request
from offbeat.seeds import derive_seed

log = logging.getLogger("offbeat")

_CLOSING_SECONDS = 10  # for the environments that are still open when a run stops


class MultiTurn:
    def __init__(
        self,
        config: Config,
        chat: Chat,
        make_world: Callable[[EpisodeThread, int], World],
        loop: asyncio.AbstractEventLoop,
        keep_for_rewards: bool,
    ) -> None:
        """With `keep_for_rewards`, an environment is closed only once its episode has been scored."""
        self.limits, self.chat, self.make_world, self.loop = config.rollout, chat, make_world, loop
        self.keep_for_rewards = keep_for_rewards
        self._open: set[World] = set()
        self._free, self._queue = config.rollout.concurrency, deque[Future[None]]()
        self._warned = False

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
        attempts = yield [self._episode(*pair, change) for pair in zip(worlds, trajectories, strict=True)]
        scores, logged = yield Grade(attempts, step, evaluating)
        yield list(map(self._close, worlds))
        completions = [
            Completion(sample, attempt.text, score, transcript)
            for trajectory, attempt, score in zip(trajectories, attempts, scores, strict=True)
            for sample, transcript in [trajectory.finished(start)]
        ]
        return Group(prompt, completions), logged

    def _world(self, seed: int) -> World:
        return self.make_world(EpisodeThread(self.loop, seed, self.limits.tool_timeout), seed)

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
        self._leave_place()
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
        try:
            if hasattr(world.environment, "close"):
                yield from world.thread.call("close", world.close_environment)
        except CallFailed as error:
            if not self._warned:
                log.warning("%s: %s. The episode keeps its reward.", world.name, error)
            self._warned = True
        world.thread.stop()
        self._open.discard(world)

    def abandon(self) -> None:
        """Close the environments of the episodes that will never end, since the run has stopped."""
        closing = []
        for world in self._open:
            if hasattr(world.environment, "close"):
                closing.append(world.thread.submit_last(world.close_environment))
            else:
                world.thread.stop()
        concurrent.futures.wait(closing, _CLOSING_SECONDS)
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
        stack.enter_context(separate_draws())
        player = MultiTurn(config, chat, make_world, stack.enter_context(background_loop()), keep_for_rewards)
        stack.callback(player.abandon)
        yield player
