"""Speculative decoding by lookup, where it should pay and where it should stay out of the way."""

import functools

import jaxllama
from benchmarks.measuring import Bench, report
from benchmarks.models import load

FUNCTION = """def summarise(orders, tax_rate):
    total = 0
    largest = None
    by_customer = {}
    skipped = []
    for order in orders:
        if order.get("cancelled"):
            skipped.append(order["id"])
            continue
        price = order["quantity"] * order["unit_price"]
        if order.get("discount"):
            price = price * (1 - order["discount"])
        total = total + price
        name = order["customer"]
        if name not in by_customer:
            by_customer[name] = 0
        by_customer[name] += price
        if largest is None or price > largest:
            largest = price
    tax = total * tax_rate
    ranking = sorted(by_customer, key=by_customer.get, reverse=True)
    if skipped:
        print("Skipped", len(skipped), "orders")
    return {
        "net": total,
        "tax": tax,
        "gross": total + tax,
        "largest": largest,
        "best": ranking[:3],
    }
"""
TASKS = {
    "Lookup, renaming a variable": (
        f"Repeat this function with the variable `total` renamed to `amount`.\n\n{FUNCTION}",
        {"temperature": 0, "max_gen_len": 256},
    ),
    "Lookup, free writing": (
        "Write a story about a lighthouse keeper.",
        {"seed": 0, "max_gen_len": 128},
    ),
}


def lookup(bench: Bench) -> None:
    def rate(llm: jaxllama.LLM, text: str, options: dict) -> float:
        return llm.chat([{"role": "user", "content": text}], **options).timing.tokens_per_s

    with load(bench) as plain, load(bench, draft="lookup") as guessing:
        for name, (text, options) in TASKS.items():
            rates = bench.take_turns(
                {
                    "plain": functools.partial(rate, plain, text, options),
                    "lookup": functools.partial(rate, guessing, text, options),
                }
            )
            report(name, rates["lookup"], "no draft", rates["plain"])
