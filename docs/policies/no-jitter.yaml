# Every caller waits exactly 100ms, 200ms, 400ms and so on.
defaults:
  backoff: {jitter: none}
