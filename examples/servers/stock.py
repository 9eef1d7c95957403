"""The MCP server that mcp_stock.py starts. It knows nothing of bide."""

from mcp.server.mcpserver import MCPServer

server = MCPServer("stock", log_level="WARNING")


@server.tool()
def count(item: str) -> int:
    """Count an item in the warehouse."""
    return {"tea": 3, "coffee": 40}.get(item.lower(), 0)


@server.tool()
def order(item: str, amount: int) -> str:
    """Order more of an item."""
    return f"Ordered {amount} of {item}."


if __name__ == "__main__":
    server.run()
