"""Tell a copy of the question from its answer. The two have the same value, and RL would find that out."""

from offbeat.rewards.maths.extraction import offered_answers
from offbeat.rewards.maths.notation import squeezed, standardise
from offbeat.rewards.maths.numbers import read_number
from offbeat.rewards.maths.reading import read


def copies_question(response: str, gold: str, question: str) -> bool:
    """Whether a plain number is wanted, and the response offers one of the question's own expressions."""
    if not all(map(read_number, _values(gold))):
        return False
    offered = (value for answer in offered_answers(response) for value in _values(answer))
    expressions = [value for value in offered if not read_number(value) and any(map(str.isdigit, value))]
    return any(squeezed(expression) in squeezed(standardise(question)) for expression in expressions)


def _values(answer: str) -> list[str]:
    return [item.rpartition("=")[2].strip() for item in read(answer).items]
