# Patient callers, whose waits keep doubling.
defaults:
  retry: {max_retries: 50}
  backoff: {max: 24h}
  budget: off
  breaker: off
