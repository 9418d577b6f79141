"""This module readies a set's problems for the `code` and `sql` rewards.

It takes each gold from the columns in which such sets are published, and adds to the prompt what a model cannot
guess: a database's tables, or the name of the function that the tests call.
"""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from offbeat.chat.messages import as_messages
from offbeat.config import Config, Data, Reward
from offbeat.records import Problem
from offbeat.rewards.sql import Databases, gold_query

_SQL_INSTRUCTION = "Answer with one SQLite query, and nothing else."


def posed(problems: Iterable[Problem], config: Config) -> list[Problem]:
    """Returns the problems as their rewards want them. Other rewards' problems stay as they are."""
    problems = list(problems)
    for source in {problem.source for problem in problems}:
        for reward in config.rewards_of(source):
            if reward.fn == "sql":
                pose = _SqlPoser(reward, config.data)
                problems = [pose(one) if one.source == source else one for one in problems]
    return problems


class _SqlPoser:
    def __init__(self, reward: Reward, data: Data) -> None:
        self.databases, self.system = Databases(reward), data.system_prompt
        self.may_add = reward.add_to_prompt and not data.rendered
        given = (*data.sources.values(), *data.eval.values())
        sources = (one["path"] if isinstance(one, dict) else one for one in given)
        paths = [Path(source).expanduser() for source in sources if isinstance(source, str)]
        self.folders = [path if path.is_dir() else path.parent for path in paths]

    def __call__(self, problem: Problem) -> Problem:
        problem = self._located(replace(problem, answer=gold_query(problem), accepted=()))
        schema, messages = self.databases.of(problem).schema, as_messages(problem.prompt)
        has_system = messages[0]["role"] == "system"
        system = messages[0]["content"] if has_system else self.system
        if not self.may_add or "create table" in f"{system}{messages}{problem.tools}".lower():
            return problem
        instruction = system or ("" if problem.tools else _SQL_INSTRUCTION)
        content = f"{instruction}\n\nThe database has these tables:\n{schema}".lstrip()
        return replace(problem, prompt=[{"role": "system", "content": content}, *messages[has_system:]])

    def _located(self, problem: Problem) -> Problem:
        """Lets a row name its database from the folder of the data, as it may a picture."""
        name = problem.columns.get("database")
        if not isinstance(name, str) or Path(name).is_file():
            return problem
        found = next((folder / name for folder in self.folders if (folder / name).is_file()), None)
        return replace(problem, columns={**problem.columns, "database": str(found)}) if found else problem
