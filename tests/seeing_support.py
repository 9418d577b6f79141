"""A run folder with three evaluations, written by hand."""

RIGHT = {0: [0], 2: [1, 2], 3: [1]}  # the problems that each evaluation got right


def answer(problem, step, note):
    right = problem in RIGHT[step]
    row = {"question": f"this is question {problem}", "level": "easy" if problem < 2 else "hard"}
    line = {"problem": problem, "greedy": True, "completion": f"said {problem} at {step}"}
    line["prompt"] = [
        {"role": "system", "content": "the tables"},
        {"role": "user", "content": row["question"]},
    ]
    line |= {
        "answer": f"SELECT {problem}",
        "reward": float(right),
        "correct": right,
        "truncated": problem == 3,
    }
    line["row"] = row | {"sql": line["answer"], note: note}
    return line if right else line | {"extra": {"sql_reason": f"it gives {problem + 3} rows"}}


def evaluated(make_run, note="note"):
    files = {f"answers/test/{step:06}.jsonl": [answer(n, step, note) for n in range(4)] for step in RIGHT}
    files["evals.jsonl"] = [{"version": step, "eval/test/accuracy": len(RIGHT[step]) / 4} for step in RIGHT]
    for step in (0, 2):
        line = answer(0, step, note) | {"step": step, "group": 0, "completion": f"trained at {step}"}
        files[f"rollouts/{step:06}.jsonl"] = [
            {key: line[key] for key in line if key not in ("problem", "greedy")}
        ]
    return make_run("a", files=files)
