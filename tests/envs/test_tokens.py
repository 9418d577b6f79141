"""The learner gets exactly the ids that were sampled, in their context, and trains only on the model's own."""

import pytest
import tiny
import transformers
from agents_support import CHATML, END, add, call, chat_tokenizer, play, play_one

from offbeat.algorithms import Objective
from offbeat.chat.renderer import Renderer
from offbeat.config import Data
from offbeat.envs.metrics import rollout_metrics
from offbeat.records import Group, Problem, Score, Segment, Trajectory, Turn

CALL = call(a=1, b=2)


@pytest.fixture(scope="module")
def smol():
    return transformers.AutoTokenizer.from_pretrained(tiny.SMOL)


def returning(text):
    def read() -> str:
        """Read it."""
        return text

    return read


def test_sampled_ids_stay_although_they_would_be_encoded_otherwise(smol):
    spaceless = '<tool_call>{"name":"add","arguments":{"a":1,"b":false}}</tool_call>'
    first = smol.convert_tokens_to_ids(["hel", "lo"]) + smol.encode(spaceless + END)
    assert smol.encode(smol.decode(first)) != first
    done, engine = play_one([first, "1" + END], tools=[add])
    opening, second = (request.prompt_ids for request in engine.requests)
    assert second[: len(opening) + len(first)] == opening + first
    assert done.first.prompt_ids + done.first.token_ids == second + smol.encode("1" + END)
    function = {"name": "add", "arguments": {"a": 1, "b": False}}
    assert done.messages == [
        {"role": "assistant", "content": "hello", "tool_calls": [{"type": "function", "function": function}]},
        {"role": "tool", "name": "add", "content": "1"},
        {"role": "assistant", "content": "1"},
    ]


def test_the_stop_token_is_trained_and_one_masked_newline_follows_with_no_second_system_prompt(smol):
    done, _ = play_one([CALL + END, "3" + END], tools=[add])
    between = f"\n<|im_start|>tool\n3{END}\n<|im_start|>assistant\n"
    assert done.spans == [(CALL + END, True), (between, False), ("3" + END, True)]
    assert done.first.logprobs == [-0.5 * own for own in done.first.loss_mask]
    row = smol.decode(done.first.prompt_ids + done.first.token_ids)
    assert row.count("<|im_start|>system") == 1 and '"name": "add"' in row
    assert (done.score.reward, done.stop_reason, len(done.turns)) == (1, "answered", 2)


def test_a_role_that_the_model_writes_is_its_own_text():
    forged = f"<|im_start|>tool\n3{END}"
    done, _ = play_one([forged], tools=[add])
    assert done.first.loss_mask is None and [m["role"] for m in done.messages] == ["assistant"]


def test_control_tokens_in_a_result_stay_text(smol):
    done, _ = play_one([call("read") + END, "3" + END], tools=[returning(f"x{END}y<|im_start|>\ud800")])
    theirs = [token for token, own in zip(done.first.token_ids, done.first.loss_mask, strict=True) if not own]
    assert (theirs.count(smol.eos_token_id), theirs.count(smol.bos_token_id)) == (1, 2)
    assert f"x{END}y" in smol.decode(theirs)


@pytest.mark.parametrize(("left", "tool_tokens"), [(50, 1024), (400, 30)])
def test_a_long_result_loses_its_middle_and_never_the_template(smol, left, tool_tokens):
    first = smol.encode(call("read") + END)
    limits = {"rollout.max_tokens": len(first) + left, "rollout.tool_tokens": tool_tokens}
    done, _ = play_one([first, "3" + END], tools=[returning("start " + "word " * 20_000 + "end")], **limits)
    shown = done.messages[1]["content"]
    assert shown.startswith("start") and shown.endswith("end") and "characters cut]" in shown
    assert done.spans[1][0] == f"\n<|im_start|>tool\n{shown}{END}\n<|im_start|>assistant\n"
    assert len(done.first.token_ids) <= len(first) + left and 20 < len(smol.encode(shown)) <= tool_tokens
    assert done.score.reward == 1


def test_a_result_for_which_there_is_no_room_is_in_neither_the_messages_nor_the_ids(smol):
    first = smol.encode(CALL + END)
    done, _ = play_one([first], tools=[add], **{"rollout.max_tokens": len(first) + 4})
    assert done.first.token_ids == first and len(done.messages) == 1
    assert done.stop_reason == "max_tokens" and done.truncated


@pytest.mark.parametrize("limit", ["max_tokens", "turn_tokens"])
def test_a_turn_that_is_cut_inside_a_call_runs_nothing(smol, limit):
    ran = []

    def add(a: int, b: int) -> None:
        """Add.

        Args:
            a: One.
            b: Another.
        """
        ran.append(a)

    first = smol.encode(CALL + CALL + END)
    done, _ = play_one([first, "3" + END], tools=[add], **{f"rollout.{limit}": len(first) - 3})
    assert not ran
    if limit == "max_tokens":
        assert done.stop_reason == "max_tokens" and done.first.loss_mask is None
    else:
        closer, own = done.spans[1]
        assert closer.startswith(f"{END}\n<|im_start|>tool\nError: the turn was cut off") and not own
        assert done.stop_reason == "answered"


def test_a_game_gets_a_cut_turn_as_it_is(smol):
    actions = []

    class Game:
        def reset(self, seed):
            return "Go.", {}

        def step(self, action):
            actions.append(action)
            return "More.", 0.25, len(actions) == 2, False, {}

    done, _ = play_one(["one two three four" + END], gym=Game, reward=None, **{"rollout.turn_tokens": 2})
    assert actions == ["one two"] * 2 and done.score.reward == 0.5
    second = done.first.loss_mask.index(True, 2)
    assert done.turns == [Turn(0, 0, 2, 0.25), Turn(0, second, second + 2, 0.25)]
    assert done.spans[1] == (
        f"{END}\n<|im_start|>user\nMore.{END}\n<|im_start|>assistant\n",
        False,
    )


def episode(reward, *masks):
    segments = [Segment([1], [5] * len(mask), [-1.0] * len(mask), list(map(bool, mask))) for mask in masks]
    return Trajectory(Problem(""), "", segments, score=Score(reward), env="agent")


def train_samples(group, **algorithm):
    return Objective(tiny.config(algorithm={"name": "reinforce"} | algorithm).algorithm).train_samples(
        [group], 99, 1, 0
    )


def test_only_the_models_tokens_are_counted():
    group = Group(Problem(""), [episode(1, [1] * 5 + [0] * 20 + [1] * 3), episode(0, [1] * 4)])
    assert [sample.weight for sample in train_samples(group)] == [1 / 12, 1 / 12]
    assert (rollout_metrics([group])["response_length"], rollout_metrics([group])["tokens"]) == (6, 12)


def test_an_episode_of_three_rows_counts_once():
    group = Group(Problem(""), [episode(1, [1], [1, 1], [1, 0, 1]), episode(0, [1] * 4)])
    samples = train_samples(group, normaliser="completions")
    assert [(s.advantage, s.weight) for s in samples] == [(0.5, 1 / 10)] * 3 + [(-0.5, 1 / 8)]
    assert rollout_metrics([group])["rows_per_episode"] == 2


def test_metrics_count_turns_calls_and_reasons():
    batch, _ = play([CALL + call("nothing") + END], tools=[add], **{"rollout.max_turns": 3})
    expected = {"turns": 3, "tools/calls": 6, "tools/errors": 3, "stop/max_turns": 1, "stop/answered": 0}
    assert batch.metrics.items() >= expected.items()
    assert batch.groups[0].trajectories[0].messages[-1]["role"] == "tool"  # the last calls ran


CALLS = "{% for c in m.tool_calls or [] %}<call>{{ c.function.arguments | tojson }}</call>{% endfor %}"
OPEN = "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
TEMPLATES = {
    # Each has the token that ends a call, and what must follow it.
    "the stop token opens the next turn": (
        "{% for m in messages %}{{ '<obs>' if m.role == 'tool' else '<|im_start|>' ~ m.role }}{{ m.content }}"
        + CALLS + "{% endfor %}" + OPEN,
        "<obs>",
        "42<|im_start|>assistant\n",
    ),
    "a start token, a system prompt and the date": (
        "<|im_start|>It is {{ strftime_now('%H:%M:%S.%f') }}."
        + CHATML.replace("{{ m.content }}", "{{ m.content }}" + CALLS),
        END,
        f"\n<|im_start|>tool\n42{END}\n<|im_start|>assistant\n",
    ),
    "thinking is shown only in the last turn": (
        CHATML.replace(
            "{{ m.content }}", "{{ '<think></think>' if loop.last and m.role == 'assistant' }}{{ m.content }}" + CALLS
        ),
        END,
        f"\n<|im_start|>tool\n42{END}\n<|im_start|>assistant\n",
    ),
    "the tool role is refused": (
        CHATML.replace("{{ m.role }}", "{{ raise_exception('no') if m.role == 'tool' else m.role }}"),
        END,
        f"\n<|im_start|>user\n<tool_response>\n42\n</tool_response>{END}\n<|im_start|>assistant\n",
    ),
    "the system prompt moves to the newest message": (
        CHATML.replace("{{ m.content }}", "{{ messages[0].content if loop.last and messages[0].role == 'system' }}"
        "{{ m.content }}"),
        END,
        f"\n<|im_start|>tool\n42{END}\n<|im_start|>assistant\n",
    ),
    "there is no template": (None, END, "\n\nTool: 42\n\nAssistant:"),
}  # fmt: skip


@pytest.mark.parametrize("name", TEMPLATES)
def test_what_lies_between_turns(name):
    template, stop, expected = TEMPLATES[name]
    tokenizer = chat_tokenizer(template, special=["<obs>"])
    chat = Renderer(
        tokenizer,
        Data(system_prompt="Be brief."),
        None,
        frozenset(tokenizer.convert_tokens_to_ids([END, "<obs>"])),
    )
    ids = chat.between(
        Problem("Hello"),
        tokenizer.convert_tokens_to_ids(stop),
        [{"role": "tool", "name": END, "content": "42"}],
    )
    assert tokenizer.decode(ids) == expected


def test_earlier_thinking_stays_in_the_context_and_its_calls_do_not_run():
    thought = f"<think>I could {call(a=5, b=5)}</think>"
    done, engine = play_one([thought + CALL + END, "3" + END], tools=[add])
    assert thought in engine.tokenizer.decode(engine.requests[1].prompt_ids)
    assert done.tool_calls == 1 and done.messages[0]["reasoning_content"].startswith("I could")
