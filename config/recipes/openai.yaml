# OpenAI. Set OPENAI_BASE_URL=http://127.0.0.1:8080/v1, and max_retries=0 on the client.
upstream: https://api.openai.com

defaults:
  retry:
    # Responses, batches, files and fine-tuning jobs create things, so a POST goes again only
    # after it was turned away: by a rate limit, or by a model that has no room for it.
    unprocessed_statuses: [429]
    statuses: [408, 409, 5xx]
    when:
      - {status: 503, body: server_is_overloaded, unprocessed: true}
      - {status: [4xx, 5xx], headers: {x-should-retry: "true"}}
    unless:
      - {headers: {x-should-retry: "false"}}
      # Waiting does not bring credit back.
      - {status: 429, body: insufficient_quota|billing_not_active}
    # Long enough for a limit by the minute to reset.
    max_retry_after: 90s
    # A client that still has its own retries on stops at this header.
    give_up_headers: {x-should-retry: "false"}
  backoff: {base: 500ms, max: 8s}
  # No attempt timeout: a slow answer is being paid for. This is just under the SDK's 10 minutes.
  timeout: {total: 9m50s}

routes:
  # A second copy of one of these costs tokens and nothing else.
  - name: inference
    match:
      methods: POST
      regex: ^/v1/(chat/completions|completions|embeddings|moderations)$
    retry: {idempotent_methods: POST}
