# Edits apply within two seconds. Try `retry: off` under `defaults`, and watch the callers.
upstream: http://flaky:8000
defaults:
  backoff: {base: 20ms}
