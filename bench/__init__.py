"""Black-box measurements of retry-proxy beside its peers, on Linux and on loopback only."""
