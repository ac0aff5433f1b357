# The defaults: jittered backoff, the budget and the breaker.
defaults:
  budget: on
  breaker: on
