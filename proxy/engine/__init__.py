"""The waiting: asyncio without sockets. Upstreams are seen through `attempt.Endpoint`."""
