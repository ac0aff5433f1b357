"""Calls each URL on the command line a hundred times, and says how many calls failed. For ever."""

import sys
import time
from urllib.request import urlopen

CALLS = 100


def fails(url: str) -> bool:
    try:
        with urlopen(url, timeout=30) as response:
            response.read()
    except OSError:
        return True
    return False


while True:
    for url in sys.argv[1:]:
        failures = sum(fails(url) for _ in range(CALLS))
        print(f"{url:<24}{failures:>3} of {CALLS} calls failed", flush=True)
    time.sleep(2)
