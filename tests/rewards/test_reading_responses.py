"""The built-in rewards read what today's models write."""

import pytest
from trajectories import said

from offbeat.config.data import Data
from offbeat.config.rewards import Reward
from offbeat.data import load_problems
from offbeat.errors import InputError
from offbeat.records import Problem, Segment, Trajectory, turns_of
from offbeat.rewards import Scorer
from offbeat.samples import Sample

CALL = '{"name": "f", "arguments": {}}'


@pytest.fixture(scope="module")
def tokenizer():
    import tokenizers
    from transformers import PreTrainedTokenizerFast

    core = tokenizers.Tokenizer(tokenizers.models.BPE({chr(code): code for code in range(128)}, []))
    core.decoder = tokenizers.decoders.Fuse()
    core.add_special_tokens(
        [
            "<think>",
            "</think>",
            "[THINK]",
            "[/THINK]",
            "<|end|>",
            "<|channel|>",
            "<|message|>",
            "<answer>",
            "</answer>",
        ]
    )
    return PreTrainedTokenizerFast(tokenizer_object=core)


@pytest.mark.parametrize("turns", [1, 2], ids=["one turn", "last turn"])
@pytest.mark.parametrize(
    ("name", "gold", "context", "completion", "reward"),
    [
        ("exact", "5", "", "maybe 4</think>5<|end|>", 1),
        ("exact", "45", "", "4</think>5", 0),
        ("exact", "5", "<think>\n", "5", 0),
        ("exact", "5", "", "[THINK]4[/THINK]It is <answer>5</answer>", 1),
        ("math", "5", "<think>\n", r"so \boxed{5}, but wait", 0),
        ("math", "5", "", r"<think>so \boxed{5}, but wait", 0),
        ("math", "5", "<think>\n", r"\boxed{4}</think>\boxed{5}", 1),
        ("math", "5", "<think></think>\n", r"\boxed{5}", 1),
        ("math", "5", "<think> it.", r"\boxed{5}", 1),
        ("math", "5", "", r"<|channel|>analysis<|message|>\boxed{5}", 0),
        ("math", "5", "", r"<|channel|>analysis<|message|>\boxed{4}<|end|><|channel|>final<|message|>5", 1),
        ("tool_call", CALL, "<think>", f"<tool_call>{CALL}</tool_call>", 0),
        ("tool_call", CALL, "<think>", f"hm</think><tool_call>{CALL}</tool_call>", 1),
        ("tool_call", "[]", "<think>", "Do I call", 0),
        ("tool_call", "[]", "<think>", "No.</think>Hello.", 1),
    ],
)
def test_thinking_is_no_answer(tokenizer, name, gold, context, completion, reward, turns):
    ids = tokenizer.encode(completion)
    text = tokenizer.decode(ids, skip_special_tokens=True)
    attempt = said(Problem("?", gold), text, ids, tokenizer.encode(f"Q{context}"))
    if turns == 2:  # the same answer as the last turn of an episode
        first = Segment(tokenizer.encode("Q")).with_turn(Sample(tokenizer.encode("1"), None, False))
        attempt.segments = [first.with_shown(attempt.first.prompt_ids).with_turn(Sample(ids, None, False))]
        attempt.env, attempt.turns = "tools", turns_of(attempt.segments)
    assert Scorer([Reward(fn=name)], tokenizer=tokenizer).score([attempt])[0][0].reward == reward


# A gold, its right responses, and wrong ones that are close to them. A response that starts with # is boxed.
CASES = [
    (
        "B",
        ["The answer is B) Paris", r"#\text{(B) Paris}", "B", "**B.** 42", "Answer: (B) 12", "#B) Vitamin C"],
        ["B or C", "#B, C", "The answer is B or C.", "#B) Paris or C) Rome", r"\boxed{B} or C", "#B + 1"],
    ),
    (
        "B",
        [
            "The correct option is B, because C is false.",
            "Answer: B. Both A and C",
            "答案是B。",
            r"#\textbf{(B) }5",
        ],
        ["B) Paris\nC) Rome", "The answer is C) B12", "Answer: B\nAnswer: C", "The answer is not B.", "Both"],
    ),
    ("A", ["The answer is A.", "Option A is correct."], ["The answer is A dog", "A man chose C."]),
    (
        "C",
        ["So\n#### C", "A is wrong, so C.", "#C Paris"],
        ["C) is wrong.", "C. Rome D. Oslo", "Answer: C) x D) y"],
    ),
    ("25:00", ["#25:00:00"], ["#30:00"]),
    ("1/0", [], ["#2/0"]),
    ("-500000", ["#negative half a million"], ["#half a million"]),
    ("A, C", ["The answers are C and A."], ["#A", "#A, B, C"]),
    (
        "18",
        [
            "答案是 18。",
            "#18元",
            "3个人，每人6元，所以一共是18元。",
            "答えは18個です。",
            "정답은 18입니다.",
            "#十八",
        ],
        ["答案是 18 或 19。", "答案不是18。", "#至少18元", "答案是180。", "#18万", "答案是负18"],
    ),
    (
        "18",
        [
            "Son 3 y 6. La respuesta es 18 días en 2 años.",
            "Ответ: 18 рублей за 3 дня",
            "#18 руб",
            "#18 Äpfel",
            "#١٨",
        ],
        ["Die Antwort ist 18 oder 19.", "Ответ: не 18", "#18α"],
    ),
    ("1:00", ["#01:00", r"#1:00 \text{ PM}", "It ends at 1:00."], ["#12:00", "#2:00", "#1"]),
    (
        "2:30 pm",
        ["#14:30", "The answer is 2:30 p.m."],
        ["#1:15 pm", "The answer is 2:30 AM.", r"#\frac{1}{15}"],
    ),
    ("2:30", [], ["#1:15", r"#\frac{1}{15}"]),
    ("3:10", [r"#\frac{3}{10}"], ["#6:20"]),
    ("3:5", ["#6:10"], []),
    ("no", ["#No", r"#\text{no}"], ["#on", r"#\text{on}"]),
    ("ten", [], ["#net"]),
    ("way", [], ["#yaw"]),
    ("xy", ["#yx"], []),
    (
        "5 million",
        ["#5000000", r"#5 \times 10^6", "#five million", "It is $5 million."],
        ["#5", "#5 billion"],
    ),
    ("1500000", [r"#\$1.5 \text{ million dollars}", "#150万", "The answer is 1.5 million."], ["#1.5"]),
    ("5", ["#five", "#5千克"], [r"#5 \text{ million}", "The answer is 5 thousand.", "#two three"]),
    ("221", ["#two hundred and twenty-one"], ["#two hundred"]),
    (
        "7",
        [
            "3 then 4 <SOLUTION>7</SOLUTION> 2 more",
            "<final_answer>7</final_answer> in 2 steps",
            "[ANSWER]7[/ANSWER] 2",
        ],
        ["<SOLUTION>8</SOLUTION> 7", "<SOLUTION>7</SOLUTION><SOLUTION>8</SOLUTION>", "<start_working_out>7"],
    ),
    (
        "7",
        [
            "<solution>\n3 is the first.\nThen 3 + 4 = 7.\n</solution>",
            "<output>7</output>",
            "<result>3</result> so it is 7.",
        ],
        [],
    ),
    (
        r"\{x | x < 2\} - \{0\}",
        [r"#(-\infty, 0) \cup (0, 2)"],
        [r"#(-\infty, 2)", r"#(-\infty, 1) \cup (1, 2)"],
    ),
    (r"a_1 + a_2 + \cdots + a_n", [r"#a_n + \ldots + a_1"], [r"#a_0 + a_1 + \cdots + a_n"]),
    (
        r"(x - a_1) \cdots (x - a_n)",
        [r"#(-1)^n (a_1 - x) \cdots (a_n - x)"],
        [r"#(a_1 - x) \cdots (a_n - x)"],
    ),
    (r"x = k\pi", [r"#n\pi", r"#t\pi, t \in \mathbb{Z}"], [r"#2n\pi", r"#r\pi"]),
    ("2k + 1", [r"#2t + 1 \text{ for some integer } t"], ["#2n + 1"]),
    ("②③", ["#2, 3"], ["#23"]),
    ("Anna will win the game.", ["#Anna"], ["#Bob", "#game"]),
    ("Anna will not win.", [], ["#Anna"]),
    ("(a + b) - b = a", ["#a"], ["#b"]),
]


@pytest.mark.parametrize(("gold", "right", "wrong"), CASES)
def test_math(grade, gold, right, wrong):
    rewards = {one: grade(rf"\boxed{{{one[1:]}}}" if one[0] == "#" else one, gold) for one in right + wrong}
    assert rewards == dict.fromkeys(right, 1) | dict.fromkeys(wrong, 0)


def test_a_question_in_millions_takes_the_word_as_its_unit(math_scorer):
    attempt = Trajectory(Problem("How many million are left?", "5"), "The answer is 5 million.")
    assert math_scorer.score([attempt])[0][0].reward == 1


@pytest.mark.parametrize(
    ("cell", "right", "wrong"),
    [
        (["USA", "United States"], ["united states", "So <answer> USA </answer>"], ["united", "<answer>USA"]),
        (["USA", "US"], ["US"], ["USA, US", "<answer>US</answer><answer>UK</answer>"]),
        ('["USA", "United States"]', ["usa"], ["UK", '["USA", "United States"]']),
        ({"text": ["USA", "US"], "answer_start": [0, 9]}, ["us"], ["9"]),
        ({"value": "USA", "aliases": ["US"]}, ["usa", "us"], ["value"]),
        ("B", ["B) Paris", "(b)"], ["B or C", "Because"]),
    ],
)
def test_exact(cell, right, wrong):
    [problem] = load_problems([{"prompt": "?", "answer": cell}], Data(), "train")
    scores, _ = Scorer([Reward(fn="exact")]).score([Trajectory(problem, text) for text in right + wrong])
    assert [score.reward for score in scores] == [1] * len(right) + [0] * len(wrong)


@pytest.mark.parametrize(
    ("gold", "right", "wrong"),
    [
        (
            "5 cm",
            ["5", "5 centimetres", r"5\,\mathrm{cm}"],
            ["5 m", r"5 \text{ m}", "5 km", "5 cm^2", "5 inches"],
        ),
        (r"5 \text{ cm}", ["5 cm", "5cm"], [r"5 \text{ m}", "5 kg", "5mm"]),
        (r"2\sqrt{3} \text{ m}^2", [r"\sqrt{12} \text{ square meters}"], [r"2\sqrt{3} \text{ cm}^{2}"]),
        (r"\frac{1}{2} \text{ hour}", [r"0.5 \text{ h}"], [r"\frac12 \text{ minutes}"]),
        (r"60 \text{ km/h}", ["60 kilometers per hour"], ["60 mph", r"60 \text{ km/s}"]),
        (r"20^\circ \text{C}", [r"20^\circ"], [r"20^\circ \text{F}"]),
        ("5 dollars", [r"\$5", "5 dollars per hour"], ["5 cents"]),
        ("3s + 2m", ["2m + 3s"], []),
        ("5", [r"5 \text{ m}"], []),
    ],
)
def test_an_answer_in_another_unit_is_wrong(grade, gold, right, wrong):
    assert [grade(rf"\boxed{{{one}}}", gold) for one in right + wrong] == [1] * len(right) + [0] * len(wrong)


def test_a_unit_counts_in_prose_and_after_a_box(grade):
    wrong = ["The answer is 5 meters.", r"So $\boxed{5}$ m.", "It is **5** feet long.", "#### 5 km"]
    right = ["The answer is 5 in total.", r"Of 5 m, we keep \boxed{5}.", r"\boxed{5} cm, which is 0.05 m"]
    assert [grade(one, "5 cm") for one in wrong + right] == [0] * 4 + [1] * 3


def test_math_is_refused_at_the_start_where_there_is_no_fork(monkeypatch):
    monkeypatch.delattr("os.fork")
    with pytest.raises(InputError, match="WSL"):
        Scorer([Reward(fn="math")])
