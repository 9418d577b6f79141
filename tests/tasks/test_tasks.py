import re

from offbeat.config import Data
from offbeat.data import load_data


def test_reverse_is_right_and_no_held_out_word_is_trained_on():
    dataset, words = load_data(Data(train="reverse", eval="reverse"), 0), []
    for problems in (dataset.train, dataset.eval["reverse"]):
        asked = [one.prompt[-1]["content"].removeprefix("Reverse: ").split(", ") for one in problems]
        assert [one.answer.split(", ") for one in problems] == [four[::-1] for four in asked]
        assert {len(set(four)) for four in asked} == {4}
        words.append({word for four in asked for word in four})
    assert not words[0] & words[1] and (len(dataset.train), len(dataset.eval["reverse"])) == (2000, 200)


def test_arithmetic_is_right_and_its_parts_never_overlap():
    dataset = load_data(Data(train="arithmetic", eval="arithmetic"), 0)
    sums = []
    for problem in dataset.train + dataset.eval["arithmetic"]:
        first, sign, second = re.fullmatch(r"What is (\d\d?) ([-+×]) (\d\d?)\?", problem.prompt).groups()
        a, b = int(first), int(second)
        assert int(problem.answer) == {"+": a + b, "-": a - b, "×": a * b}[sign] >= 0
        sums.append((sign, frozenset((a, b))))
    assert (len(dataset.train), len(dataset.eval["arithmetic"]), len(set(sums))) == (2056, 200, 2256)
