"""The task that every client is given, and what must be true once it is done."""

import json

import pydantic
from clients.scripted import FORECAST, PONDER, SKIES, THOUGHT

CONTEXT = 12_288  # less than the max_tokens that pydantic-ai sends to Anthropic
QUESTION = "What are the skies of Tromsø and Oslo?"
REPORT = "Sum this up: sleet, hail."


class Forecast(pydantic.BaseModel):
    city: str
    skies: list[str]
    degrees: int


ANSWER = Forecast(**FORECAST)


class Task:
    def __init__(self, turns_file, reasons):
        self.reasons, self.thought = reasons, THOUGHT if reasons else ""
        self.question, self.report = (f"{PONDER}. " * reasons + x for x in (QUESTION, REPORT))
        self._turns_file, self._cities = turns_file, []
        turns_file.write_text("")

        def get_weather(city: str) -> str:
            """Gives a city's sky.

            Args:
                city: Its name.
            """
            self._cities.append(city)
            return SKIES[city]

        self.get_weather = get_weather

    def check_loop(self, keeps_reply=True):
        """`keeps_reply` says that the client sends all of a reply back, with its reasoning."""
        assert sorted(self._cities) == sorted(SKIES)
        (first, reply), (second, _) = map(json.loads, self._turns_file.read_text().splitlines())
        assert self.question in first
        assert (THOUGHT in reply) == self.reasons
        assert all(sky in second and sky not in first for sky in SKIES.values())
        # To the letter, or the second turn would not find the first in the cache.
        kept = first + reply if keeps_reply else first
        assert second[: len(kept)] == kept
