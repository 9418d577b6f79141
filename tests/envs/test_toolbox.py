"""Tools as people have them: described from their hints or their schema, and called only with sound arguments."""

import asyncio
import dataclasses
import enum
import functools
import inspect
import json
import sys
from pathlib import Path
from typing import Annotated, Literal

import psutil
import pydantic
import pytest
from PIL import Image
from transformers.utils import get_json_schema

from offbeat.chat.calls import Call
from offbeat.config import load_config, read_config
from offbeat.envs.toolbox import bind, content_of, load_tools
from offbeat.errors import InputError
from offbeat.runs.stored_config import write_config
from offbeat.usercode import CallFailed, job

SERVER = [sys.executable, str(Path(__file__).with_name("mcp_server.py"))]
SCHEMA = {
    "name": "half",
    "parameters": {
        "type": "object",
        "properties": {"n": {"type": "integer", "minimum": 0}},
        "required": ["n"],
    },
}


class Unit(enum.Enum):
    C = "celsius"


class Place(pydantic.BaseModel):
    city: str
    unit: Unit = Unit.C


@dataclasses.dataclass
class Span:
    days: int


def plain(json: int, unit: Unit = Unit.C, kind: Literal["a", "b"] | None = None, limit: int = None) -> str:  # noqa: RUF013
    """Take plain values.

    Args:
        json: A number.
        unit: A unit.
        kind: A kind.
        limit: A limit.
    """
    return json, unit, kind, limit


def rich(places: list[Place], span: Span, share: Annotated[float, pydantic.Field(le=1)] = 1.0):
    """Take models.

    Args:
        places: Where.
        span: How long.
        share: How much.
    """
    return places, span, share


def search(index, query: str, key: str = ""):
    """Search.

    Args:
        query: The words.
        key: A secret.
    """
    return index, query, key


def tools_of(*entries):
    return {tool.name: tool for tool in load_tools(load_config({"tools": list(entries)}).tools)}


def run(tools, name, /, **arguments):
    value = bind(Call(name, arguments), tools)()
    return asyncio.run(value) if inspect.iscoroutine(value) else value


def test_a_plain_function_is_described_as_transformers_does():
    assert json.dumps(tools_of(plain)["plain"].schema) == json.dumps(get_json_schema(plain)["function"])


def test_arguments_are_converted_to_their_hints():
    tools = tools_of(plain, rich)
    assert run(tools, "plain", json="3", unit="celsius", limit=None) == (3, Unit.C, None, None)
    given = {"places": [{"city": "Oslo"}], "span": {"days": 2}}
    assert run(tools, "rich", **given) == ([Place(city="Oslo")], Span(2), 1.0)
    shown = tools["rich"].schema["parameters"]["properties"]
    assert shown["places"]["items"]["properties"]["unit"]["enum"] == ["celsius"] and "$" not in json.dumps(
        shown
    )
    assert shown["share"] == {"type": "number", "maximum": 1, "description": "How much."}


@pytest.mark.parametrize(
    ("name", "arguments", "fault"),
    [
        ("plain", {"json": ""}, "json: Input should be a valid integer"),
        ("plain", {"json": 1.5}, "json: Input should be a valid integer"),
        ("plain", {"json": None}, "json: Input should be a valid integer"),
        ("plain", {}, "json: Field required"),
        ("plain", {"json": 1, "unit": "kelvin"}, "unit: Input should be 'celsius'"),
        ("plain", {"json": 1, "other": 1}, "other: Extra inputs"),
        (
            "rich",
            {"places": [{}], "span": {"days": 1}, "share": 2},
            r"places\.0\.city: Field required; share: ",
        ),
        ("half", {"n": -1}, "n: -1 is less than the minimum"),
        ("half", {"n": ""}, "n: '' is not of type 'integer'"),
        ("search", {"query": "q", "key": "mine"}, "key: Extra inputs"),
    ],
)
def test_a_bad_argument_is_an_error_for_the_model(name, arguments, fault):
    tools = tools_of(
        plain, rich, {"schema": SCHEMA, "fn": lambda **given: 1 / 0}, functools.partial(search, [], key="k")
    )
    with pytest.raises(CallFailed, match=f"{name} got wrong arguments. {fault}"):
        bind(Call(name, arguments), tools)


def test_what_a_partial_fixes_is_hidden_from_the_model():
    tools = tools_of(functools.partial(search, "index", key="secret"))
    assert list(tools["search"].schema["parameters"]["properties"]) == ["query"]
    assert run(tools, "search", query="q") == ("index", "q", "secret")


def test_a_schema_takes_any_callable_and_is_stored_with_its_files_path(tmp_path, monkeypatch):
    assert run(tools_of({"schema": {"type": "function", "function": SCHEMA}, "fn": dict}), "half", n=4) == {
        "n": 4
    }
    monkeypatch.chdir(tmp_path)
    Path("mine.py").write_text("def half(n): return n // 2")
    entries = [
        {"schema": SCHEMA, "fn": "mine.py:half"},
        {"schema": SCHEMA, "fn": len},
        {"mcp": ["python", "mine.py"]},
    ]
    write_config(load_config({"tools": entries}), tmp_path)
    first, second, third = read_config(tmp_path / "config.yaml")["tools"]
    assert (first["fn"], second["fn"]) == (f"{tmp_path / 'mine.py'}:half", "python:len")
    assert third == {"mcp": ["python", str(tmp_path / "mine.py")]} and run(tools_of(first), "half", n=4) == 2


@pytest.mark.parametrize(
    ("entry", "fault"),
    [
        ({"mcp": "python server.py"}, r'as a list, such as \["python", "server.py"\]'),
        ({"mcp": []}, "but a tool is"),
        ({"schema": SCHEMA}, "but a tool is"),
        ({"schema": {"type": "object"}, "fn": len}, "has no name"),
        ({"schema": SCHEMA | {"parameters": {"type": "dict"}}, "fn": len}, "half are no JSON schema"),
        ({"schema": SCHEMA, "fn": lambda arguments: 1}, "cannot be called as the schema of half says"),
        ({"mcp": ["no-such-program"]}, "no-such-program does not answer"),
        ({"mcp": [sys.executable, "-c", "exit('No key is set.')"]}, "It last wrote: No key is set."),
    ],
)
def test_a_bad_entry_is_refused(entry, fault):
    with pytest.raises(InputError, match=fault):
        tools_of(entry)


def test_a_real_mcp_server_lends_its_tools_and_ends_with_the_job():
    with job():
        tools = tools_of({"mcp": SERVER})
        assert tools["add"].schema["parameters"]["properties"]["point"]["required"] == ["x", "y"]
        assert content_of(run(tools, "add", point={"x": 1, "y": 2})) == ("3", ())
        with pytest.raises(CallFailed, match="'y' is a required property"):
            run(tools, "add", point={"x": 1})
        with pytest.raises(Exception, match="x is negative"):
            run(tools, "add", point={"x": -1, "y": 2})
        text, [picture] = content_of(run(tools, "look"))
        assert (text, picture.size) == ("<image>", (3, 2))
        server = psutil.Process(int(content_of(run(tools, "process"))[0]))
    assert not server.is_running()


def test_pictures_are_found_in_a_result_and_anything_else_is_its_text():
    image = Image.new("RGB", (4, 4))
    parts = [{"type": "text", "text": "An <image> tag:"}, {"type": "image", "image": image}]
    for result, text in [
        (image, "<image>"),
        (parts, "An <image > tag:\n<image>"),
        ({"a": [image]}, "{'a': ['<image>']}"),
    ]:
        assert content_of(result)[0] == text and len(content_of(result)[1]) == 1
    for result in ("<image>", [], (1, 2), None, [{"type": "image", "title": "Dog", "url": "dog.png"}]):
        assert content_of(result) == (str(result), ())
