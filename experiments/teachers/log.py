"""Write a log of the `lookup` recipe's untrained model, as an agent would keep it: `log.py FILE [key=value …]`.

It has one episode for each of 500 names, none of which is in the eval set, and only messages, tools and a reward.
"""

import json
import sys
import tempfile
from pathlib import Path
from typing import Any

from offbeat.commands.sample import sample
from offbeat.config import load_config, parse_overrides
from offbeat.tasks.lookup import code_of, lookup_rows

EPISODES = 500


def problems() -> list[dict[str, Any]]:
    """The task has 300 names to train on, so some come again with another ending."""
    rows = [row for _, row in lookup_rows("train")]
    *example, question = rows[0]["prompt"]
    names = [row["completion"][0]["tool_calls"][0]["function"]["arguments"]["name"] for row in rows]
    return [
        {
            "prompt": [*example, question | {"content": question["content"].replace(names[0], name)}],
            "answer": str(code_of(name)),
        }
        for name in [*names, *(name + "th" for name in names)][:EPISODES]
    ]


def as_logged(line: dict[str, Any]) -> dict[str, Any]:
    example = [one | {"weight": 0} if one["role"] == "assistant" else one for one in line["prompt"]]
    return {"messages": example + line["messages"], "tools": line["tools"], "reward": line["reward"]}


if __name__ == "__main__":
    size = {"rollout": {"prompts": EPISODES, "group_size": 1}, "steps": 1, "data.train": problems()}
    with tempfile.TemporaryDirectory() as folder:
        sampled = Path(folder, "rollouts.jsonl")
        sample(load_config("lookup", size, *parse_overrides(sys.argv[2:])), sampled)
        lines = [as_logged(json.loads(line)) for line in sampled.read_text().splitlines()]
    print(f"The mean reward is {sum(line['reward'] for line in lines) / len(lines):.2f}.", file=sys.stderr)
    (file := Path(sys.argv[1])).parent.mkdir(parents=True, exist_ok=True)
    file.write_text("".join(json.dumps(line) + "\n" for line in lines))
