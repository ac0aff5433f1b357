"""An upstream is a changing set of addresses, and a connection is evidence about one replica.

    attempts -> addresses -> names, probes, choice -> replica -> health
             -> checks
             -> connections

`addresses` and all that it imports know nothing of HTTP or of attempts.
"""

from proxy.engine.upstream.attempts import Upstream

__all__ = ["Upstream"]
