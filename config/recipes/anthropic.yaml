# Anthropic. Set ANTHROPIC_BASE_URL=http://127.0.0.1:8080, and max_retries=0 on the client.
upstream: https://api.anthropic.com

defaults:
  retry:
    # Batches and files create things, so a POST goes again only after it was turned away:
    # 429 is a rate limit, and 529 an overloaded API.
    unprocessed_statuses: [429, 529]
    statuses: [408, 409, 5xx]
    when:
      - {status: [4xx, 5xx], headers: {x-should-retry: "true"}}
    unless:
      - {headers: {x-should-retry: "false"}}
      # A spend limit looks like a rate limit, and can last for the rest of the month.
      - {status: 429, body: spend_limit_reached}
    # Long enough for a limit by the minute to reset.
    max_retry_after: 90s
    # A client that still has its own retries on stops at this header.
    give_up_headers: {x-should-retry: "false"}
  backoff: {base: 500ms, max: 8s}
  # No attempt timeout: a slow answer is being paid for. This is just under the SDK's 10 minutes.
  timeout: {total: 9m50s}

routes:
  # Beta features include MCP servers, whose tools may write. These keep the defaults.
  - name: beta
    match: {headers: {anthropic-beta: "*"}}
  # A second copy of a message costs tokens. Delete this route if Anthropic runs tools for you
  # that change things, such as code in a container that you reuse.
  - name: messages
    match:
      methods: POST
      regex: ^/v1/messages(/count_tokens)?$
    retry: {idempotent_methods: POST}
