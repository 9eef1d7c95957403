"""An agent with no model gathers prices from several sources at once. A resumed run asks no source twice."""

import asyncio

from pydantic import BaseModel

from bide import BaseAgent, Context, Runner

PRICES = {"north": 21, "south": 18, "east": None}


class Quote(BaseModel):
    shop: str
    product: str
    price: int


async def fetch_quote(shop: str, product: str) -> Quote:
    await asyncio.sleep(0.1)  # In place of a request.
    if (price := PRICES[shop]) is None:
        raise ConnectionError(f"{shop} is down")
    return Quote(shop=shop, product=product, price=price)


class PriceFinder(BaseAgent):
    async def run(self, ctx: Context, input: str) -> list[Quote]:
        async def ask(ctx: Context, shop: str) -> Quote:
            # Reading is safe to repeat, so after a crash nobody has to say whether it happened.
            return await ctx.step("fetch", fetch_quote, shop, input, idempotent=True)

        answers = await ctx.map(ask, PRICES, on_error="collect")
        quotes = [answer for answer in answers if isinstance(answer, Quote)]
        return sorted(quotes, key=lambda quote: quote.price)


agent = PriceFinder("price_finder")

if __name__ == "__main__":
    for quote in Runner(agent).run_sync("kettle").output:
        print(f"{quote.product} at {quote.shop}: {quote.price}")
