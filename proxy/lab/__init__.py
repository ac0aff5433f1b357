"""Faulty upstreams to try the proxy on: the demo over sockets, the simulator without."""
