"""Sockets and HTTP/1.1: the server towards callers and the pool towards upstreams."""
