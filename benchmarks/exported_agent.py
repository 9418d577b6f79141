"""Scores an exported `lookup` agent with transformers alone, greedily, on the recipe's held-out names.

offbeat supplies only the problems and the tool. Compare the result with `offbeat eval RUN eval.samples=1`:

    offbeat export RUN exported
    python benchmarks/exported_agent.py exported
"""

import argparse
import json
import re

import transformers

from offbeat.recipes.lookup import lookup
from offbeat.tasks.lookup import lookup_rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--limit", type=int, help="score only the first names, as eval.limit does")
    arguments = parser.parse_args()
    model = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype="float32")
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model, padding_side="left")

    def turn(chats: list[list[dict]]) -> list[str]:
        inputs = tokenizer.apply_chat_template(
            chats, tools=[lookup], add_generation_prompt=True, padding=True, return_tensors="pt"
        )
        ids = model.generate(**inputs, max_new_tokens=40, do_sample=False)
        return tokenizer.batch_decode(ids[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)

    rows = [row for _, row in lookup_rows("eval")][: arguments.limit]
    texts, calling = turn([row["prompt"] for row in rows]), {}
    for at, (row, text) in enumerate(zip(rows, texts, strict=True)):
        try:
            call = json.loads(re.search("<tool_call>(.*?)</tool_call>", text, re.DOTALL)[1])
            result = {"role": "tool", "content": str(lookup(**call["arguments"]))}
        except (TypeError, ValueError, KeyError):
            continue
        asked = {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": call}]}
        calling[at] = [*row["prompt"], asked, result]
    answers = dict(zip(calling, turn(list(calling.values())) if calling else [], strict=True))
    right = sum(
        re.findall(r"\d+", answers.get(at, texts[at]))[-1:] == [row["answer"]] for at, row in enumerate(rows)
    )
    print(f"{len(calling)} of {len(rows)} called the tool, and {right} answered rightly.")


if __name__ == "__main__":
    main()
