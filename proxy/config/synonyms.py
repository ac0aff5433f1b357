"""What other proxies and libraries call our keys, for the hint about an unknown key."""

import re
from collections.abc import Container

_SYNONYMS = {
    "listen": "port bind",
    "defaults.retry.max_retries": "retries num_retries",
    "defaults.retry.statuses": "on retry_on codes status_codes",
    "defaults.backoff": "backoff retry_back_off",
    "defaults.backoff.base": (
        "initial min delay initial_interval base_interval initial_backoff initial_delay"
    ),
    "defaults.backoff.max": "cap max_interval max_backoff max_delay",
    "defaults.backoff.factor": "multiplier backoff_multiplier backoff_coefficient",
    "defaults.timeout.attempt": "read per_try per_try_timeout attempt_timeout try_timeout",
    "defaults.breaker": "circuit_breaker circuit_breakers",
}
_OUR_KEYS = {word: key for key, words in _SYNONYMS.items() for word in words.split()}
_COUNTS_OF_ATTEMPTS = ("attempts", "max_attempts", "maximum_attempts", "tries")
_OFTEN_MIXED_UP = ("retry", "backoff", "timeout")


def hint_for(name: str, block: object, known: Container[str]) -> str | None:
    """`name` is written under the key `block`, which takes only the keys in `known`."""
    word = re.sub("(?<=[a-z])(?=[A-Z])|-", "_", name).lower()
    if word in _COUNTS_OF_ATTEMPTS:
        hint = hint_for("num_retries", block, known)
        return f"{hint} It leaves out the first attempt, so 3 attempts are max_retries: 2."
    if word not in _OUR_KEYS:
        return None
    path = _OUR_KEYS[word].split(".")
    for start in reversed(range(len(path))):
        if path[start] in known:
            return f"did you mean {'.'.join(path[start:])}?"
    if block in _OFTEN_MIXED_UP and path[0] == "defaults" and path[1] != block:
        return f"did you mean {'.'.join(path[1:])}? {path[1]} goes beside {block}, not inside it."
    # This far from its key, a short word such as `min` probably means something else.
    return f"did you mean {'.'.join(path)}?" if "_" in word else None
