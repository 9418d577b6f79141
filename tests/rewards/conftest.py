import pytest

from offbeat.config.rewards import Reward
from offbeat.records import Problem, Trajectory
from offbeat.rewards import Scorer


@pytest.fixture(scope="session")
def math_scorer():
    """One for all tests, since its worker takes a second to start."""
    with Scorer([Reward(fn="math")]) as scorer:
        yield scorer


@pytest.fixture(scope="session")
def grade(math_scorer):
    def grade(response, gold):
        [score], _ = math_scorer.score([Trajectory(Problem("?", gold), response)])
        return score.reward

    return grade
