# yaml-language-server: $schema=policy.schema.json
#
# A starter policy. Only `upstream` is needed; docs/policy.md lists every key.
#   retry-proxy check config/policy.yaml
#   retry-proxy explain config/policy.yaml POST /payments -H 'Idempotency-Key: 1'
#   retry-proxy run config/policy.yaml

listen: 8080                      # callers connect here
upstream: http://127.0.0.1:8000   # the service that the proxy stands in front of

defaults:                         # every route inherits these, key by key
  retry:
    max_retries: 5
    statuses: [408, 429, 502, 503, 504]
  backoff:
    base: 100ms
    max: 30s
    jitter: full
    stretch: on                   # a lone request's retries last until breaker.max_wait

routes:                           # the first match wins; other requests get the defaults
  - name: health                  # a health check must see failures as they are
    match: {path: /healthz}
    passthrough: on

  - name: search                  # a POST that only reads is safe to send twice
    match: {prefix: /search}
    retry: {idempotent_methods: [GET, HEAD, POST]}
    timeout: {attempt: 2s, total: 10s}

  - name: payments                # only if the service deduplicates by Idempotency-Key
    match: {prefix: /payments}
    retry: {idempotency_key: trust, max_retries: 3}

# tcp:                            # new connections wait while a database restarts; see docs/tcp.md
#   - {listen: 5432, upstream: "postgresql://db:5432"}
