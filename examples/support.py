"""An internet provider's support agent, with retrieval, a handoff, a sub-dialogue and a transfer."""

import re
from typing import Annotated

from msgspec import Meta

from cueline import Agent, Session, ToolContext, Transfer, Verbatim, tool

Email = Annotated[str, Meta(pattern=r"^\S+@\S+\.\S+$")]
Month = Annotated[int, Meta(ge=1, le=12)]

HELP_DESK_NUMBER = "+12025550100"
MIN_KEYWORD_MATCHES = 2
ARTICLES_BY_KEYWORDS = {
    "router light red blinking offline": "A red light means no signal. Unplug the router for thirty seconds.",
    "wifi password forgot network": "The wifi password is on the sticker under the router.",
    "moving house address": "Moving is free, and needs two weeks' notice.",
}

outbox: dict[str, tuple[str, Month]] = {}  # A fake mail service, keyed by idempotency key.


async def search_articles(session: Session, text: str) -> str:
    """Return the articles that match `text`. This hook runs inside drafts, so it has no side effects."""
    query_terms = set(re.findall(r"\w+", text.lower()))
    return "\n".join(
        article
        for keywords, article in ARTICLES_BY_KEYWORDS.items()
        if len(query_terms & set(keywords.split())) >= MIN_KEYWORD_MATCHES
    )


@tool(repeatable=True)
async def to_a_person() -> Transfer:
    """Pass the caller to a person, if they ask for one or you cannot help."""
    return Transfer(HELP_DESK_NUMBER, "I'm putting you through to a colleague.")


email_agent = Agent(
    name="ask_email",
    instructions="Get the caller's email address, and nothing else. Give up if they would rather not say.",
    greeting="Which email address should I send it to?",
)


@tool
async def send_invoice(ctx: ToolContext, month: Month) -> Verbatim:
    """Email a copy of a month's invoice. It asks for the address itself."""
    address = await ctx.run(email_agent, Email, or_fail="The caller gave no address, so nothing was sent.")
    outbox[ctx.idempotency_key] = (address, month)
    return Verbatim(f"The invoice is on its way to {address}.")


billing_agent = Agent(
    name="billing",
    description="For invoices and payments.",
    instructions="You are Acme Internet's billing desk, on the phone. Answer in one short spoken sentence.",
    tools=[send_invoice, to_a_person],
    handoffs=lambda: [agent],
)

agent: Agent = Agent(
    name="support",
    description="For everything but invoices and payments.",
    instructions="You are Acme Internet's support line. Answer briefly, and only from the articles shown.",
    greeting="Acme Internet, how can I help?",
    prepare=search_articles,
    tools=[to_a_person],
    handoffs=[billing_agent],
)
