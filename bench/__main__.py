"""Every measurement but the soak, as Markdown. Exits 1 if one fails or misses its bar."""

import sys

from bench import faults, overhead, startup

sys.exit(max(part.main([]) for part in (overhead, startup, faults)))
