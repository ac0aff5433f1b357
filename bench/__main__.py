"""The main measurements, as Markdown. Exits 1 if one fails or misses its bar."""

import sys

from bench import deduplicate, deliveries, faults, overhead, sharing, startup

if __name__ == "__main__":  # worker processes may import this file again
    parts = overhead, startup, faults, sharing, deliveries, deduplicate
    try:
        sys.exit(max(part.main([]) for part in parts))
    except KeyboardInterrupt:
        sys.exit(130)
