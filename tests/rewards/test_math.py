from fractions import Fraction

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=60)


@pytest.mark.parametrize(
    ("gold", "response", "reward"),
    [
        ("5", r"2+3</think>\boxed{5}", 1),
        (r"2 + \sqrt{5}", r"\boxed{2}", 0),
        (r"2 + \sqrt{5}", r"\boxed{\sqrt{5}+2}", 1),
        ("2x - y + 7 = 0", r"\boxed{5x + 3y - 1 = 0}", 0),
        ("2x - y + 7 = 0", r"\boxed{y = 2x + 7}", 1),
        ("6", r"\boxed{6\sqrt(3)}", 0),
        ("1/2^{99}", r"\boxed{1/2^{98}}", 0),
        ("41", "3*16 = 48, less 7. Final Answer: **41**", 1),
        ("48", "3*16 = 48, less 7. Final Answer: **41**", 0),
        ("1250", "#### 1,250", 1),
        ("1250", r"\boxed{1250}", 1),
        ("1250", "The answer is $1,250.", 1),
    ],
)
def test_faults_that_other_graders_shipped(grade, gold, response, reward):
    assert grade(response, gold) == reward


@pytest.mark.parametrize(
    "response",
    [
        "42",
        "42.",
        "**42**",
        "34 + 8 = 42",
        "34+8=42",
        "$34 + 8 = 42$",
        r"\(34 + 8 = 42\)",
        "6 x 7 = 42",
        "6 × 7 is 42!",
        "34 + 8 equals 42",
        "34 + 8 = 42\n\nSo the sum of 34",
        "34 + 8 = 42\n\nTo see why, we add 34 and",
        "What is 34 + 8? 42",
        "The sum of 34 and 8 is 42.",
        "The result of 34 + 8 is 42. Let me",
        "The answer to 34 + 8 is 42.",
        "The answer is 42 (34 + 8).",
        "The answer is 42, because 40 + 2 is a sum.",
        "The answer is 42 apples in 3 boxes.",
        "The answer is:\n\n$$42$$",
        "The answer is 34 + 8 = 42.",
        "Answer: 42\nI checked it 3 times.",
        "**Final Answer:** 42",
        "Final answer: the cost of 3 pens is $42.",
        "She had $5 and $37, so she now has **$42** in 2 purses.",
        "She buys 6 packs. She has 42 apples.",
        "1. Add 30 and 8.\n2. Then 38 + 4 = 42.",
        "#### 1. Add the tens\nThe total is 42.",
        "The answer is 40 for the tens.\n#### 42",
        "<answer>\n42\n</answer>",
        r"<think>\boxed{7}? No.</think> The answer is 42.",
        r"I will use \boxed{}. It is \boxed{42}.",
        r"I will use \boxed{}. The answer is 42.",
        r"\boxed{42}, or $\frac{84}{2}$",
        r"\boxed{42} and again \boxed{42.0}",
        r"\boxed{42}. The answer is correct, as 34 + 8 shows.",
        r"The answer is 41? No: \boxed{42}",
        r"$\boxed 42$",
        r"\boxed{\textbf{42}}",
        "The answer is ４２",
    ],
)
def test_the_answer_is_found(grade, response):
    assert grade(response, "42") == 1


@pytest.mark.parametrize(
    "response",
    [
        "",
        "34 + 8",
        "42 + 0",
        "What is 42 + 0?",
        "What is 84 - 42",
        "Is it 42?",
        "To find the sum of 42 and 0, we",
        "To calculate 42 × 1, we",
        r"\boxed{34 + 8}",
        r"\boxed{6 \times 7}",
        r"\boxed{6 7}",
        r"\boxed{4 2}",
        "The answer is 34 + 8.",
        "41 or 42",
        "42 or 43",
        "40, 41, 42",
        "40 41 42",
        "41\n42",
        "It is 41. It is 42.",
        "It is 41. Or maybe 42.",
        "34 + 8 = 41\n34 + 8 = 42",
        "The answer is 42, or maybe 43.",
        "The answer is 42 apples or 43 apples.",
        "The answer is 42. Or maybe 43.",
        "The answer is 41. The answer is 42.",
        "The answer is not 42.",
        "It isn't 42.",
        "The answer is between 42 and 50.",
        "#### 41\n#### 42",
        r"\boxed{41} \boxed{42}",
        r"\boxed{42} \boxed{41}",
        r"\boxed{41, 42}",
        r"\boxed{42 \text{ or } 43}",
        r"\boxed{\pm 42}",
        r"$\boxed{42}$ or $43$",
        r"\boxed{42} No wait, the answer is 43.",
        r"\boxed{\text{at least } 42}",
        r"\boxed{x > 42}",
        r"\boxed{42x}",
        r"\boxed{42 abc}",
        r"\boxed{42\pi}",
        r"\boxed{42!}",
        r"\boxed{42",
        "The answer is -42.",
        "The answer is 42.5",
        "The answer is 142",
        r"<think>\boxed{42}",
        r"\boxed{42}</think>",
    ],
)
def test_restating_hedging_and_near_misses_earn_nothing(grade, response):
    assert grade(response, "42") == 0


# The gold, a right answer, and a wrong one that is close to it.
CASES = [
    ("27.0", "27", "27.04"),
    ("0.5", r"\frac12", r"\frac13"),
    (r"\frac{7}{2}", r"3\frac{1}{2}", r"3\frac{1}{3}"),
    (r"\frac{1}{3}", "0.333333", "0.33"),
    (r"\frac{1}{3}", r"0.\overline{3}", r"0.\overline{31}"),
    (r"\frac{3}{20,000}", "0.00015", "0.00016"),
    (r"10,\!000", "10{,}000", "9999.99"),
    ("4.4e7", r"4.4 \times 10^7", r"4.4 \times 10^8"),
    ("3e-12", r"3\cdot 10^{-12}", r"4\cdot 10^{-12}"),
    ("2^{200}", "4^{100}", "2^{200}+1"),
    ("0", r"\sqrt{2}+\sqrt{3}-\sqrt{5+2\sqrt{6}}", r"e^{-50}"),
    ("12", "4(3)/1", "4(3)/2"),
    ("2.33", r"\frac{7}{3}", r"\frac{7}{4}"),
    ("1.414", r"\sqrt{2}", "1.4"),
    ("1.25", r"\frac{5}{4}", "1.251"),
    ("37.5%", r"\frac{3}{8}", r"\frac{3}{80}"),
    (r"15\%", "15", "1.5"),
    (r"\frac{\pi}{4}", r"45^\circ", "45"),
    (r"60^{\circ}", "60", r"60\%"),
    ("101_2", "101", "101_3"),
    (r"\frac{2}{5}", "2:5", "5:2"),
    (r"\$18.90", r"18.9 \text{ dollars}", "18"),
    (r"25 \mathrm{~cm}^{2}", "25", "625"),
    ("9", "9 square feet", "9 x"),
    ("3", r"3^{\text{rd}}", r"3^{2}"),
    (r"4:30 \text{ p.m.}", r"4:30\text{ PM}", r"4:30 \text{ a.m.}"),
    (r"\text{(C)}", "C", "D"),
    (r"\text{Evelyn}", "evelyn", "Evenly"),
    ("2, 5", r"5 \text{ cats and } 2 \text{ dogs}", "2"),
    ("$2$, $5$", r"\{5, 2\}", "2, 5, 7"),
    ("1, 1, 2", "2, 1, 1", "1, 2"),
    (r"2 \pm \sqrt{3}", r"2-\sqrt3, 2+\sqrt3", r"2+\sqrt3"),
    ("(1, 2)", "x = 1, y = 2", "(2, 1)"),
    ("(1, 2)", r"\left(1,\ 2\right)", r"x = 1 \text{ or } x = 2"),
    ("(3,105)", "(3, 105)", "3105"),
    (r"\begin{pmatrix} 1 \\ -2 \end{pmatrix}", "(1, -2)", "(1, 2)"),
    (
        r"\begin{pmatrix} 1 & 0.5 \\ 0 & 1 \end{pmatrix}",
        r"\begin{bmatrix} 1 & 1/2 \\ 0 & 1 \end{bmatrix}",
        r"\begin{bmatrix} 1 & 0 \\ 1/2 & 1 \end{bmatrix}",
    ),
    ("(2, 7]", r"2 < x \leq 7", r"2 \le x \le 7"),
    (r"x \geq 3", r"[3, +\infty)", r"y \ge 3"),
    (r"(-\infty, 0) \cup (4, \infty)", r"x > 4 \text{ or } x < 0", "x > 4"),
    (r"\{t \mid 0 < t < 1\}", r"t \in (0, 1)", "[0, 1]"),
    ("x ≠ 1", r"(-\infty, 1) \cup (1, \infty)", "x = 1"),
    ("a + b > 2c", "4c < 2a + 2b", "a + b < 2c"),
    ("x = 3", "3", "y = 3"),
    ("f(t) = t^2", "f(x) = x^2", "f(x) = x^3"),
    ("x^2 + y^2 = 4", "2y^2 = 8 - 2x^2", "4"),
    ("xy = 4", r"\frac{4}{x}", "4"),
    ("(x+1)^2", "x^2 + 2x + 1", "x^2 + 1"),
    ("|x|", r"\sqrt{x^2}", "x"),
    ("R - r", "-r + R", "r - R"),
    ("ab + ac", "a(b + c)", "a(b - c)"),
    (r"\sin 2x", r"2 \sin x \cos x", r"2 \sin x"),
    (r"\lfloor n/2 \rfloor", r"\lceil (n-1)/2 \rceil", r"\lceil n/2 \rceil"),
    ("2i", "(1+i)^2", "-2i"),
    (r"\binom{5}{2}", "10", "20"),
    (r"\log_2 8", "3", "4"),
    (r"2\sqrt{3}", "√12", "√13"),
    (r"\infty", r"+\infty", r"-\infty"),
    ("f(a) + 1", "1 + f(a)", "f(a) - 1"),
]


@pytest.mark.parametrize(("gold", "right", "wrong"), CASES)
def test_notation(grade, gold, right, wrong):
    assert grade(rf"\boxed{{{right}}}", gold) == 1
    assert grade(rf"\boxed{{{wrong}}}", gold) == 0


@pytest.mark.parametrize(
    ("response", "gold"),
    [
        (r"\boxed{2} and \boxed{5}", "5, 2"),
        ("The answers are 2 and 5.", "5, 2"),
        (r"The answer is $\frac{\sqrt{3}}{2}$ meters.", r"\sqrt{3}/2"),
        ("The answer is x^2 + 1.", "1 + x^2"),
        ("The answer is (3, 4).", "(3,4)"),
        ("So the line is y = 2x + 7.", "2x - y + 7 = 0"),
        ("The answer is (B).", "B"),
        ("Final answer: Petya", r"\text{Petya}"),
        ("5 - 8 = -3", "-3"),
        ("The answer is -$3.", "-3"),
        (r"Final Answer: The final answer is $\frac{1}{2}$. I hope it is correct.", "0.5"),
    ],
)
def test_other_kinds_of_answer_are_found(grade, response, gold):
    assert grade(response, gold) == 1


FORMATS = ["#### {}", r"So $\boxed{{{}}}$.", "The answer is {}.", "1 + 1 = {}", "Answer: **{}**"]
integers = st.integers(-(10**15), 10**15)


@seeded
@given(integers, integers, st.sampled_from(FORMATS), st.sampled_from(["{}", "{:,}", "{}.00"]))
def test_an_integer_matches_only_itself(grade, value, other, form, digits):
    response = form.format(digits.format(value))
    assert grade(response, str(value)) == 1
    assert grade(response, str(other)) == (value == other)


@seeded
@given(st.fractions(-50, 50, max_denominator=50), st.integers(1, 9), st.integers(0, 1))
def test_fractions_match_by_value(grade, value: Fraction, factor, offset):
    response = rf"\boxed{{\dfrac{{{value.numerator * factor + offset}}}{{{value.denominator * factor}}}}}"
    assert grade(response, str(value)) == (offset == 0)


@seeded
@given(st.lists(st.integers(0, 99), min_size=2, max_size=5, unique=True), st.sampled_from(FORMATS))
def test_hedging_earns_nothing_for_any_of_its_values(grade, values, form):
    for response in form.format(" or ".join(map(str, values))), "\n".join(map(form.format, values)):
        assert [grade(response, str(value)) for value in values] == [0] * len(values)


@settings(seeded, max_examples=20)
@given(st.integers(1, 9), st.integers(1, 9), st.integers(0, 1))
def test_a_product_matches_its_expansion(grade, a, b, offset):
    assert grade(rf"\boxed{{(x+{a})(x+{b})}}", f"x^2+{a + b}x+{a * b + offset}") == (offset == 0)


PIECES = [
    *"{}()[]$\\^_,.=<|-+/:%½ \n10x",
    r"\boxed{",
    r"\frac",
    r"\text{",
    r"\pm",
    "####",
    " or ",
    "answer is ",
]
scraps = st.lists(st.sampled_from(PIECES) | st.characters(), max_size=12).map("".join)


@settings(seeded, max_examples=200)
@given(scraps, scraps)
def test_any_text_gets_a_verdict(grade, response, gold):
    assert grade(response, gold) in (0, 1)
    assert grade(rf"\boxed{{{response}}}", "987654321") == 0
