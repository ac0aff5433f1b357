"""Every measurement but the soak, as Markdown. Exits 1 if one fails or misses its bar."""

import sys

from bench import deliveries, faults, overhead, startup

if __name__ == "__main__":  # worker processes may import this file again
    try:
        sys.exit(max(part.main([]) for part in (overhead, startup, faults, deliveries)))
    except KeyboardInterrupt:
        sys.exit(130)
