from offbeat.report import transcripts
from offbeat.report.options import Options
from offbeat.report.pooling import find_runs
from offbeat.report.report import analyse


def episode_metrics(step):
    reasons = {"stop/answered": 0.75, "stop/max_turns": 0.25} if step == 1 else {"stop/answered": 1.0}
    return {"turns": 2.0, "tools/calls": 1.0, "tools/errors": 0.5, "stop/error": 0.0} | reasons


def test_turns_tool_errors_and_the_stop_reasons_that_occurred_are_drawn(make_run):
    single_turn, agent = make_run("a"), make_run("b", metrics=episode_metrics, algorithm="dapo")
    for others in ([], [make_run("c", algorithm="reinforce")]):
        before, study = (analyse(find_runs([run, *others]), Options()) for run in (single_turn, agent))
        assert list(study.curves) == [
            *before.curves,
            "turns",
            "tools/errors",
            "stop/answered",
            "stop/max_turns",
        ]
        lines = [line.mean for line in study.curves["stop/max_turns"].values()]
        assert lines == [[0, 0.25, 0]] + [[]] * len(others)


def test_a_long_episode_keeps_its_ends_and_its_short_turns():
    exchange = [
        {"role": "tool", "content": f"start{'x' * 100_000}end"},
        {"role": "assistant", "content": "Again."},
    ]
    messages = exchange * 100 + [{"role": "assistant", "content": "42"}]
    spans = [[message["content"], message["role"] == "assistant"] for message in messages]
    for pieces in (transcripts.turns(messages), transcripts.spans(spans)):
        assert sum(len(piece.text) for piece in pieces) < 1.2 * transcripts.EPISODE_CHARACTERS
        assert pieces[0].text.startswith("start") and pieces[0].text.endswith("end")
        assert {piece.text for piece in pieces if piece.by_model} == {"Again.", "42"}
        assert [piece.text for piece in pieces if piece.gap] == ["[… 161 parts left out …]"]
    assert transcripts.turns(messages)[-1].label == "turn 101"


def test_messages_of_any_shape_are_shown():
    messages = [
        {"role": "assistant", "content": None},
        {"role": "user", "content": [{"text": "é"}]},
        {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": '{"a":1}'}}, 7]},
        "bare",
    ]
    texts = [piece.text for piece in transcripts.turns(messages)]
    assert texts == ["", '[{"text": "é"}]', 'f({"a":1})', "7", "bare"]
