"""The built-in task `reverse` asks for a list of words backwards, which a 135M model gets right only now and then."""

from collections.abc import Iterator
from typing import Any

from offbeat.records import Message
from offbeat.seeds import derive_seed

PROBLEMS = {"train": 2000, "eval": 200}
_LENGTH = 4

# No word of an evaluation is ever trained on, so a gain there is the skill and not memory.
_WORDS = {
    "train": """cat dog sun tree book rain fish moon milk door ship road bird king salt wind fire rose lamp coat
        bed cup map key box leaf star rock sand snow corn rice bean cake soup wolf bear duck frog goat hill lake
        farm town park ring bell drum flag rope nail wall roof gate desk shoe hand foot nose hair""",
    "eval": """cow pig bee owl fox hen sea ice oil tea jam nut bag pot fan net bus van boat bike coin card gold iron
        wood seed root lion deer cave pond rug soap fork bowl kite nest tent wheel clock""",
}


def _exchange(words: list[str]) -> list[Message]:
    return [
        {"role": "user", "content": f"Reverse: {', '.join(words)}"},
        {"role": "assistant", "content": ", ".join(reversed(words))},
    ]


def reverse_rows(role: str) -> Iterator[tuple[str, dict[str, Any]]]:
    role = "train" if role == "train" else "eval"
    examples = [*_exchange(["red", "car", "hat", "arm"]), *_exchange(["pen", "egg", "sky", "toy"])]
    for number in range(1, PROBLEMS[role] + 1):
        words = sorted(_WORDS[role].split(), key=lambda word: derive_seed("reverse", number, word))[:_LENGTH]
        question, answer = _exchange(words)
        yield (
            f"reverse {role} problem {number}",
            {"prompt": [*examples, question], "answer": answer["content"]},
        )
