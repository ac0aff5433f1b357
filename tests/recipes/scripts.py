"""Steps for the scripts of mock services."""

import json
from pathlib import Path

from tests.support.sockets import reply

RECIPES = Path(__file__).parents[2] / "config" / "recipes"


def json_reply(status, document, headers=None):
    headers = {"Content-Type": "application/json", **(headers or {})}
    return reply(status, json.dumps(document).encode(), headers)


def api_error(status, headers=None, **error):
    """Stripe, OpenAI and Anthropic all describe a failure under `error`."""
    return json_reply(status, {"error": {"message": "It failed.", **error}}, headers)
