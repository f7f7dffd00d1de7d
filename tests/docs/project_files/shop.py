from cueline import Agent


async def cancel_order() -> str:
    """Cancel the whole order."""
    return "The order is cancelled."


async def cancel_item(item: int) -> str:
    """Take one item off the order."""
    return f"Item {item} is cancelled."


agent = Agent(tools=[cancel_order, cancel_item])
