"""This module offers the tools of an MCP server as async functions."""

import asyncio
import contextlib
import json
import os
import shlex
import tempfile
from typing import Any

from offbeat.chat.schemas import Code, Schema, without_references
from offbeat.errors import InputError
from offbeat.usercode import after_job

_START_SECONDS = 120  # `npx` and `uvx` may have to fetch the server first


class ToolError(Exception):
    """The server says that a call failed."""


def connect(server: str | list[str]) -> list[tuple[Schema, Code]]:
    """Starts a command's server, or reaches one at a URL, and gives its tools. All episodes share the session."""
    try:
        import mcp
        from anyio.from_thread import start_blocking_portal
    except ImportError:
        raise InputError(
            "An MCP server needs mcp, which is not installed. Run: pip install 'offbeat[mcp]'"
        ) from None

    with contextlib.ExitStack() as stack:
        log = stack.enter_context(
            tempfile.TemporaryFile("w+", errors="replace")
        )  # it would garble the terminal
        portal = stack.enter_context(start_blocking_portal())
        address: Any = server
        if isinstance(server, list):
            command = mcp.StdioServerParameters(command=server[0], args=server[1:], env=dict(os.environ))
            address = mcp.stdio_client(command, errlog=log)
        try:
            opening = mcp.Client(address, read_timeout_seconds=_START_SECONDS)
            client = stack.enter_context(portal.wrap_async_context_manager(opening))
            listed = portal.call(_every_tool, client)
        except Exception as error:  # from the process, the network or the protocol
            log.seek(0)
            raise _did_not_start(server, error, log.read()) from None
        if not listed:
            raise InputError(f"tools: the MCP server {_name(server)} offers no tools.")
        after_job(stack.pop_all().close)

    def function(name: str) -> Code:
        async def call(**arguments: Any) -> list[dict[str, Any]]:
            # rollout.tool_timeout cancels the call, so it needs no limit of its own.
            sent = portal.start_task_soon(client.call_tool, name, arguments, float("inf"))
            return _parts(await asyncio.wrap_future(sent))

        return call

    return [(_schema(tool), function(tool.name)) for tool in listed]


async def _every_tool(client: Any) -> list[Any]:
    tools = list((page := await client.list_tools()).tools)
    while page.next_cursor:
        tools += (page := await client.list_tools(cursor=page.next_cursor)).tools
    return tools


def _schema(tool: Any) -> Schema:
    parameters = {"type": "object", "properties": {}} | without_references(tool.input_schema)
    return {"name": tool.name, "description": tool.description or "", "parameters": parameters}


def _parts(result: Any) -> list[dict[str, Any]]:
    parts = [_part(block) for block in result.content]
    if result.is_error:
        raise ToolError(" ".join(part.get("text", "") for part in parts))
    structured = result.structured_content
    return parts or [
        {"type": "text", "text": json.dumps(structured, ensure_ascii=False) if structured else ""}
    ]


def _part(block: Any) -> dict[str, Any]:
    if block.type == "image":
        return {"type": "image", "image": f"data:{block.mime_type};base64,{block.data}"}
    text = getattr(getattr(block, "resource", block), "text", None)
    if text is None and block.type != "resource_link":
        raise ToolError(f"its result is of the type {block.type}, and only text and pictures can be shown")
    return {"type": "text", "text": str(block.uri) if text is None else text}


def _did_not_start(server: str | list[str], error: BaseException, log: str) -> InputError:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    wrote = f" It last wrote: {log.strip().splitlines()[-1][:300]}" if log.strip() else ""
    return InputError(
        f"tools: the MCP server {_name(server)} does not answer ({error or type(error).__name__}).{wrote}"
    )


def _name(server: str | list[str]) -> str:
    return server.partition("?")[0] if isinstance(server, str) else shlex.join(server)
