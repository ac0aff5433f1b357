# Patient callers, whose waits stop growing at 5s.
defaults:
  retry: {max_retries: 50}
  backoff: {max: 5s}
  budget: off
  breaker: off
