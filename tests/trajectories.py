"""Trajectories that no model sampled."""

from offbeat.records import Problem, Score, Segment, Trajectory

QUESTION = Problem("q")


def answer(
    ids, logprobs=None, reward=None, prompt_ids=(), problem=QUESTION, text="", truncated=False, mask=None
):
    one = Trajectory.of_answer(problem, text, Segment(list(prompt_ids), ids, logprobs, mask), truncated)
    one.score = Score(reward, reward == 1)
    return one


def said(problem, text, ids, prompt_ids=()):
    return answer(ids, prompt_ids=prompt_ids, problem=problem, text=text)
