"""A pizzeria's ordering agent, with an editable cart, a confirmation prompt and card payment by DTMF."""

import asyncio
from collections import Counter
from dataclasses import dataclass, field
from typing import Annotated, Literal

from msgspec import Meta

from cueline import Agent, HangUp, Settings, ToolContext, ToolError, Verbatim, tool

Dish = Literal["margherita", "pepperoni", "salad", "lemonade"]
Count = Annotated[int, Meta(ge=1, le=20)]

PRICES: dict[Dish, int] = {"margherita": 12, "pepperoni": 14, "salad": 7, "lemonade": 3}
CARD_DIGIT_COUNT = 16
CHARGE_LATENCY_S = 2
INSTRUCTIONS = f"""\
You take pickup orders for Corner Pizza, on the phone. Answer in one short spoken sentence.
The menu, in dollars: {PRICES}.
Use add and remove as the caller chooses. Use check_out once they have finished: it reads the order back and
takes the card, so never ask for a card number yourself. Use end_call when they need nothing more."""


@dataclass
class FakePaymentService:
    """A payment service that all sessions share. It declines a card that ends in 0002."""

    sales_by_key: dict[str, tuple[dict[Dish, int], int]] = field(default_factory=dict)

    async def charge_card(
        self, card_number: str, dishes: dict[Dish, int], dollars: int, *, idempotency_key: str
    ) -> bool:
        """Return whether the card was accepted. A repeated `idempotency_key` adds no second sale."""
        await asyncio.sleep(CHARGE_LATENCY_S)
        if card_number.endswith("0002"):
            return False
        self.sales_by_key.setdefault(idempotency_key, (dishes, dollars))
        return True


class Order:
    """The cart of one session, and the tools that modify it."""

    def __init__(self, payment_service: FakePaymentService) -> None:
        self.payment_service = payment_service
        self.cart: Counter[Dish] = Counter()

    @tool(repeatable=True)  # "And another lemonade" repeats the arguments on purpose.
    async def add(self, dish: Dish, count: Count = 1) -> str:
        """Add to the order."""
        self.cart[dish] += count
        return self.format_summary()

    @tool(repeatable=True)
    async def remove(self, dish: Dish, count: Count = 1) -> str:
        """Take something off the order."""
        if self.cart[dish] < count:
            raise ToolError(f"The order has only {self.cart[dish]} {dish}.")
        self.cart -= {dish: count}
        return self.format_summary()

    def format_confirmation_prompt(self) -> str:
        """Return the prompt for `check_out`, or raise `ToolError` if the cart is empty."""
        if not self.cart:
            raise ToolError("The order is empty.")
        return self.format_summary()

    # The total is computed from the cart, so the LLM cannot change it through an argument.
    @tool(confirm=format_confirmation_prompt, filler="I'm charging your card.")
    async def check_out(self, ctx: ToolContext) -> Verbatim:
        """Read the order back, take the caller's card and send the order to the kitchen."""
        dishes = self.cart.copy()
        dollars = self.get_total_dollars()
        card_number = await ctx.keypad(
            "Please key in your card number.", digits=CARD_DIGIT_COUNT, or_fail="No card was keyed in."
        )
        is_accepted = await self.payment_service.charge_card(
            card_number, dishes, dollars, idempotency_key=ctx.idempotency_key
        )
        if not is_accepted:
            raise ToolError("The card was declined.")
        self.cart -= dishes
        return Verbatim(f"You've paid {dollars} dollars. It will be ready in twenty minutes.")

    def get_total_dollars(self) -> int:
        """Return the price of the dishes in the cart."""
        return sum(PRICES[dish] * count for dish, count in self.cart.items())

    def format_summary(self) -> str:
        """Return a sentence that lists the dishes and their total."""
        items = [f"{count} {dish}s" if count > 1 else f"a {dish}" for dish, count in self.cart.items()]
        item_list = ", ".join(items) or "nothing"
        return f"That's {item_list}, for {self.get_total_dollars()} dollars."

    def create_agent(self) -> Agent:
        """Return an agent whose tools use this cart."""
        return Agent(
            instructions=INSTRUCTIONS,
            greeting="Corner Pizza, what would you like?",
            tools=[self.add, self.remove, self.check_out, end_call],
            settings=Settings(private_keys=True),  # Also hides a card number that no tool asked for.
        )


@tool(repeatable=True)
async def end_call() -> HangUp:
    """End the call."""
    return HangUp("Thanks for calling. Goodbye.")


payment_service = FakePaymentService()


async def agent() -> Agent:
    """Create the agent for one call, with an empty cart."""
    return Order(payment_service).create_agent()
