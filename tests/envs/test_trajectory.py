"""Every kind of episode leaves the same record, and the stored line keeps all of it that is learned from."""

import dataclasses
import json
from pathlib import Path

import pytest
from agents_support import END, Scripted, add, call, play, save_caller

from offbeat.config import load_config
from offbeat.envs import Envs, Sampling
from offbeat.envs.env import Env, Step
from offbeat.envs.runner import RolloutRunner
from offbeat.formats.batches import from_line, to_line
from offbeat.formats.lines import rollout_lines
from offbeat.inputs import open_inputs
from offbeat.records import Segment
from offbeat.runs.files import to_json
from offbeat.samples import Sample


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_caller(tmp_path_factory.mktemp("caller"))


class Game:
    def reset(self, seed):
        self.turns = 0
        return "Go.", {}

    def step(self, action):
        self.turns += 1
        return "More.", self.turns / 4, self.turns == 2, False, {}


KINDS = {
    "answer": (["3" + END], {}, [None]),
    "tools": ([call(a=1, b=2) + END, "3" + END], {"tools": [add]}, [None, None]),
    "game": (["1" + END, "3" + END], {"gym": Game}, [0.25, 0.5]),
}


@pytest.mark.parametrize("kind", KINDS)
def test_turns_point_at_the_models_tokens_and_survive_the_disk(model, kind):
    texts, settings, rewards = KINDS[kind]
    batch, engine = play(texts, model, **settings)
    [one], [line] = batch.groups[0].trajectories, rollout_lines(batch)
    assert [engine.tokenizer.decode(one.token_ids[turn.start : turn.end]) for turn in one.turns] == texts
    assert [turn.reward for turn in one.turns] == rewards == line.get("turn_rewards", rewards)
    assert ("turn_rewards" in line, "versions" in line) == (kind == "game", False)
    assert one.answer.prompt_ids == engine.requests[-1].prompt_ids and one.environment is None

    versions = [0] * (len(one.token_ids) - 1) + [1]
    one.segments = [dataclasses.replace(one.first, versions=versions)]
    [back] = from_line(json.loads(to_json(to_line(batch))), Path()).groups[0].trajectories
    assert (back.segments, back.turns, back.messages) == (one.segments, one.turns, one.messages)


def test_shown_tokens_are_masked_and_keep_the_version_of_the_turn_before():
    def turn(token, version):
        return Sample([token], [-1.0], False, candidates=[[token, 9]], versions=[version])

    segment = Segment([1]).with_turn(turn(2, 5)).with_shown([3, 4]).with_turn(turn(5, 6))
    assert segment == Segment(
        [1], [2, 3, 4, 5], [-1, 0, 0, -1], [True, False, False, True], [5, 5, 5, 6], [[2, 9], [], [], [5, 9]]
    )


def test_a_new_kind_of_episode_is_reset_and_step(model):
    class Echo(Env):
        name = "echo"

        def reset(self):
            return (yield from self.call("reset", lambda: " Say 3."))

        def step(self, sample):
            yield from super().step(sample)
            right = self.trajectory.text == "3"
            return Step([{"role": "user", "content": "No."}] * (not right), 1.0 if right else -0.25, right)

    class Echoes(Envs):
        def make(self, context, caller):
            return Echo(context, caller)

    config = load_config(
        {"model": model, "reward": "exact", "data.train": [{"prompt": "Hi.", "answer": "3"}]}
    )
    with open_inputs(config) as inputs, (envs := Echoes(config)).running(inputs.renderer, False):
        engine = Scripted(inputs.renderer.tokenizer, ["2" + END, "3" + END])
        (runner := RolloutRunner({"policy": engine}, inputs.scorer)).version = 7
        group, _ = runner.run(envs.rollout(inputs.train[0], [0, 1], Sampling(99, 1.0), 0))
    for one in group.trajectories:
        assert (one.problem.prompt, one.stop_reason) == ("Hi. Say 3.", "done")
        assert one.score.parts == {"exact": 1, "echo": 0.75} and one.first.versions == [7] * len(
            one.token_ids
        )
