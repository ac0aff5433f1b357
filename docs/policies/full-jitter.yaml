# The default: each wait is drawn from zero up to its ceiling.
defaults:
  backoff: {jitter: full}
