"""Below HTTP: names, connections, TLS and the proxies on the way to an upstream."""
