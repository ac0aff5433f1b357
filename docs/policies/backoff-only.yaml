# Jittered backoff, and nothing else to restrain retries.
defaults:
  budget: off
  breaker: off
