"""This module readies a set's problems for the `code` and `sql` rewards.

It takes each gold from the columns in which such sets are published, and adds to the prompt what a model cannot
guess: a database's tables, or the name of the function that the tests call.
"""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from offbeat.chat.messages import as_messages
from offbeat.config import Config, Reward
from offbeat.config.rewards import SANDBOXED_REWARDS
from offbeat.errors import InputError
from offbeat.records import Message, Problem
from offbeat.rewards.code_tests import Assertions, Cases, as_gold, tests_of
from offbeat.rewards.sandboxed import BadGold
from offbeat.rewards.sql import Databases, gold_query

_SQL_INSTRUCTION = "Answer with one SQLite query, and nothing else."


def posed(problems: Iterable[Problem], config: Config) -> list[Problem]:
    """Returns the problems as their rewards want them. Other rewards' problems stay as they are."""
    problems = list(problems)
    for source in {problem.source for problem in problems}:
        for reward in config.rewards_of(source):
            if reward.fn in SANDBOXED_REWARDS:
                pose = _sql_problems if reward.fn == "sql" else _code_problems
                own = iter(pose([one for one in problems if one.source == source], reward, config))
                problems = [next(own) if one.source == source else one for one in problems]
    return problems


def _may_add(problem: Problem, reward: Reward, config: Config) -> bool:
    return reward.add_to_prompt and bool(problem.prompt) and not config.data.rendered


def _code_problems(problems: list[Problem], reward: Reward, config: Config) -> list[Problem]:
    done, faults = [], []
    for problem in problems:
        problem = replace(problem, answer_as_written=problem.answer_as_written or problem.answer)
        try:
            tests = tests_of(problem)
        except BadGold as error:  # `check` and the reward will say so
            faults.append(f"{problem.origin}: {error}")
            done.append(replace(problem, answer=f"({error})"))
            continue
        if tests and _may_add(problem, reward, config):
            problem = _with_request(problem, _request(tests, problem.prompt))
        gold = as_gold(tests) if tests else None
        if config.algorithm.is_supervised:  # it imitates the gold, which must then be a solution
            gold = problem.answer or (tests.reference if tests else None)
        done.append(replace(problem, answer=gold))
    if len(faults) == len(problems):
        raise InputError(f"reward: code can use no row's tests. In {faults[0]}.")
    return done


def _request(tests: Assertions | Cases, prompt: str | list[Message]) -> str:
    """Says what the tests expect of the code, unless the prompt does."""
    text = "\n".join(message["content"] for message in as_messages(prompt))
    if isinstance(tests, Cases):
        return "" if "python" in text.lower() else "Write a Python program that reads standard input."
    if tests.start or all(f"{name}(" in text for name in tests.wanted):
        return ""
    if tests.example:
        return f"Your Python code should pass this test:\n{tests.example}"
    return f"Your Python code should define {' and '.join(tests.wanted)}."


def _with_request(problem: Problem, request: str) -> Problem:
    if not request:
        return problem
    messages = [dict(message) for message in as_messages(problem.prompt)]
    last = next((message for message in reversed(messages) if message["role"] == "user"), messages[-1])
    last["content"] = f"{last['content'].rstrip()}\n{request}"
    return replace(problem, prompt=last["content"] if isinstance(problem.prompt, str) else messages)


def _sql_problems(problems: list[Problem], reward: Reward, config: Config) -> list[Problem]:
    data = config.data
    given = (
        one["path"] if isinstance(one, dict) else one for one in (*data.sources.values(), *data.eval.values())
    )
    paths = [Path(source).expanduser() for source in given if isinstance(source, str)]
    folders, databases, done = (
        [path if path.is_dir() else path.parent for path in paths],
        Databases(reward),
        [],
    )
    for problem in problems:
        problem = _located(replace(problem, answer=gold_query(problem), accepted=()), folders)
        schema, may_add = databases.of(problem).schema, _may_add(problem, reward, config)
        done.append(_with_schema(problem, schema, data.system_prompt) if may_add else problem)
    return done


def _located(problem: Problem, folders: list[Path]) -> Problem:
    """Lets a row name its database from the folder of the data, as it may a picture."""
    name = problem.columns.get("database")
    if not isinstance(name, str) or Path(name).is_file():
        return problem
    found = next((folder / name for folder in folders if (folder / name).is_file()), None)
    return replace(problem, columns={**problem.columns, "database": str(found)}) if found else problem


def _with_schema(problem: Problem, schema: str, system: str | None) -> Problem:
    messages = as_messages(problem.prompt)
    if has_system := messages[0]["role"] == "system":
        system = messages[0]["content"]
    if "create table" in f"{system}{messages}".lower():
        return problem
    content = system or ("Give your final answer as one SQLite query." if problem.tools else _SQL_INSTRUCTION)
    if "CREATE TABLE" not in str(problem.tools):
        content += f"\n\nThe database has these tables:\n{schema}"
    return replace(problem, prompt=[{"role": "system", "content": content}, *messages[has_system:]])
