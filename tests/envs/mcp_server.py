"""A real MCP server for the tests, which speaks over its standard streams."""

import io
import os

import PIL.Image
import pydantic
from mcp.server.mcpserver import Image, MCPServer
from mcp.server.mcpserver.exceptions import ToolError

server = MCPServer("tests")


class Point(pydantic.BaseModel):
    x: int
    y: int


@server.tool()
def add(point: Point) -> int:
    """Add a point's coordinates."""
    if point.x < 0:
        raise ToolError("x is negative")
    return point.x + point.y


@server.tool()
def look() -> Image:
    """Take a picture."""
    PIL.Image.new("RGB", (3, 2)).save(file := io.BytesIO(), "PNG")
    return Image(data=file.getvalue(), format="png")


@server.tool()
def process() -> int:
    """Give the server's process id."""
    return os.getpid()


if __name__ == "__main__":
    server.run()
