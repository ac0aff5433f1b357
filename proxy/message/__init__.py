"""Heads, bodies and trailers, in no particular version of HTTP, and the memory that they take."""
