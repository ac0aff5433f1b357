# Jittered backoff and the default budget, without the breaker.
defaults:
  breaker: off
