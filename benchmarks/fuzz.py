"""Fuzz the data readers or the tool-call parser with Atheris, which `pip install atheris` provides.

    python benchmarks/fuzz.py readers|calls CORPUS_FOLDER -max_total_time=600 [more libFuzzer flags]

A reader may only return problems or raise InputError, and the parser and its reward may not raise at all. Neither
may take over 5 s or 1 GiB. The folder keeps what was found, so a later run carries on. A failing input is saved
beside it, and giving that file in place of the folder replays it.
"""

import contextlib
import functools
import gzip
import io
import json
import logging
import sys
import tempfile
import warnings
import zipfile
from pathlib import Path

import atheris
import openpyxl
import pyarrow.parquet

with atheris.instrument_imports(include=["offbeat"]):
    from offbeat.chat.calls import FORMS, parse_reply
    from offbeat.chat.thinking import THINKING
    from offbeat.config import Data
    from offbeat.data import load_data, read_rollouts
    from offbeat.errors import InputError
    from offbeat.rewards.tools.matching import tool_call_reward
    from offbeat.rewards.tools.parsing import UnreadableGold

SUFFIXES = (".jsonl", ".json", ".csv", ".txt", ".csv.gz", ".xlsx", ".parquet", ".rollouts.jsonl")
SHEET = "xl/worksheets/sheet1.xml"
CALL = {"name": "f", "arguments": {"a": "x", "n": [1, {"b": None}]}}
TOOLS = [{"name": "f", "parameters": {"properties": {"a": {"type": "string"}, "n": {"type": "integer"}}}}]
TURNS = [
    {"role": "user", "content": [{"text": "Q"}]},
    {"role": "assistant", "tool_calls": [{"function": CALL}]},
]
ROWS = [
    {"question": "Q", "context": "C", "answer": "so \\boxed{1,000}"},
    {"question": "Q", "choices": ["A)x", "B)y"], "answer": 1},
    {"question": {"stem": "Q", "choices": {"label": ["1", "2"], "text": ["x", "y"]}}, "answerKey": "2"},
    {"messages": TURNS, "tools": TOOLS, "system": "S"},
    {"prompt": [[{"from": "human", "value": "Q"}]], "reward_model": {"ground_truth": {"target": ["a", 2.5]}}},
    {"instruction": "I", "input": "Q", "answers": {"value": "a", "aliases": ["b"]}},
]
ROLLOUT = {"format_version": 2, "step": 0, "group": 0, "prompt": "Q", "completion": "a", "reward": 0.5}
ROLLOUT |= {"prompt_ids": [1], "token_ids": [2], "logprobs": [-0.5], "loss_mask": [1], "messages": TURNS}
TABLES = ['question,answer\n"Q, ""x""",2\nR,50%\n', "T\n```\nquestion;A;B;answer\nQ;x;2,5;B\n```\n"]
TABLES += ["question\toptions\tanswer\nQ\t['x', 'y']\t1\n"]


@functools.cache
def workbook() -> dict[str, bytes]:
    book = openpyxl.Workbook()
    for row in (["question", "answer"], ["Q", 2.5], [7, True]):
        book.active.append(row)
    book.save(file := io.BytesIO())
    with zipfile.ZipFile(file) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def reader_seeds() -> list[bytes]:
    pyarrow.parquet.write_table(
        pyarrow.Table.from_pylist(ROWS[1:2]), file := io.BytesIO(), compression="none"
    )
    lines = [json.dumps(row).encode() for row in ROWS]
    tables = [table.encode() for table in TABLES]
    contents = (
        *([line + b"\n" + line for line in lines], [b'{"data": [%s]}' % line for line in lines]),
        *(tables, [TABLES[2].encode("utf-16"), lines[0]], tables),
        *([workbook()[SHEET]], [file.getvalue()], [json.dumps(ROLLOUT).encode()]),
    )
    return [bytes([kind]) + content for kind, files in enumerate(contents) for content in files]


def read(folder: Path, data: bytes) -> None:
    """The first byte picks the format. Packed files are packed here, since a checksum would stop any change."""
    suffix, content = SUFFIXES[sum(data[:1]) % len(SUFFIXES)], data[1:]
    path = folder / f"rows{suffix}"
    path.write_bytes(gzip.compress(content) if suffix.endswith(".gz") else content)
    if suffix == ".xlsx":
        with zipfile.ZipFile(path, "w") as archive:
            for name, part in (workbook() | {SHEET: content}).items():
                archive.writestr(name, part)
    with contextlib.suppress(InputError):
        if "rollouts" in suffix:
            read_rollouts(str(path))
        else:
            for problem in load_data(Data(train=str(path)), seed=0).train:
                assert problem.prompt and isinstance(problem.answer, str | None)


def call_seeds() -> list[bytes]:
    arguments = json.dumps(CALL["arguments"])
    bodies = [
        *(json.dumps(CALL), "[f(a='x', n={1, 2})]", 'call:f{a:<|"|>x<|"|>,n:3}', f"f[ARGS]{arguments}"),
        *("f><parameter=n>3</parameter>", "f<arg_key>a</arg_key><arg_value>3</arg_value>"),
        f"function<｜tool▁sep｜>f\n```json\n{arguments}```",
        'f"><｜DSML｜parameter name="n" string="false">3</｜DSML｜parameter>',
    ]
    texts = [f"{opener}{body}{closer or ''}" for opener, (closer, _) in FORMS.items() for body in bodies]
    texts += [f"{opener}Hm.{closer}{bodies[0]}" for opener, closer in THINKING.items()]
    texts += [
        f"<|channel|>commentary to=functions.f<|message|>{arguments}<|call|>",
        '[{"f": {"a": ["x", ""]}}]',
    ]
    return [text.encode() for text in texts + bodies]


def parse(_: Path, data: bytes) -> None:
    text = data.decode(errors="replace")
    for call in parse_reply(text, TOOLS).calls:
        assert (call.name is None) == (call.error is not None)
        json.dumps([call.name, call.arguments], ensure_ascii=False).encode()  # as a template will write it
    assert 0 <= tool_call_reward(text, json.dumps(CALL)) <= 1
    with contextlib.suppress(UnreadableGold):
        assert 0 <= tool_call_reward(json.dumps(CALL), text) <= 1


def main() -> None:
    targets = {"readers": (read, reader_seeds), "calls": (parse, call_seeds)}
    if len(sys.argv) < 3 or sys.argv[1] not in targets:
        sys.exit(__doc__)
    (target, seeds), corpus = targets[sys.argv[1]], Path(sys.argv[2])
    if not corpus.exists():
        corpus.mkdir(parents=True)
        for number, seed in enumerate(seeds()):
            (corpus / f"seed-{number}").write_bytes(seed)
    logging.disable()
    warnings.simplefilter("ignore")
    flags = ["-timeout=5", "-rss_limit_mb=1024", f"-artifact_prefix={corpus}-", *sys.argv[3:]]
    with tempfile.TemporaryDirectory() as folder:
        atheris.Setup([sys.argv[0], str(corpus), *flags], functools.partial(target, Path(folder)))
        atheris.Fuzz()


if __name__ == "__main__":
    main()
