"""Everything that an attempt must get past: breaker, bulkhead, rate limit and connection limit.

The gate never sees a request. One that must wait hands in a `Claim`, and gets `Permit`s back.
"""
