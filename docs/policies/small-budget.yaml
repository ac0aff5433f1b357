# For a large fleet, where each sidecar sees few requests.
defaults:
  budget: {burst: 5, min_per_second: 0.1}
  breaker: {failures: 3}
