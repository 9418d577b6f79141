"""Trains a model to use an MCP server, which is this file run with `serve`. It needs: pip install 'offbeat[mcp]'"""

import sys

from mcp.server.mcpserver import MCPServer

import offbeat

server = MCPServer("sums")


@server.tool()
def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


if __name__ == "__main__" and sys.argv[1:] == ["serve"]:
    server.run()
elif __name__ == "__main__":
    rows = [{"question": f"What is {a} + {b}?", "answer": a + b} for a in range(10, 30) for b in range(10)]
    tools = [{"mcp": [sys.executable, __file__, "serve"]}]
    offbeat.train(model="Qwen/Qwen2.5-0.5B-Instruct", data={"train": rows}, tools=tools, steps=20)
