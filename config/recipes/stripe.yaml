# Stripe. Set the client's API base to http://127.0.0.1:8080; the API key stays with the client.
upstream: https://api.stripe.com

defaults:
  retry:
    # Stripe runs each key once. Its SDKs send their own key; any other POST gets one here.
    idempotency_key: generate
    statuses: [409, 5xx]
    # Rate limits and lock timeouts.
    unprocessed_statuses: [429]
    # Stripe's own advice beats the status. It says false for a 500 that it would only replay.
    when:
      - {status: [4xx, 5xx], headers: {stripe-should-retry: "true"}}
    unless:
      - {headers: {stripe-should-retry: "false"}}
    # The SDKs obey this too, so they do not start over once the proxy has given up.
    give_up_headers: {stripe-should-retry: "false"}
  backoff: {base: 500ms, max: 5s}
  # Answer before the Python SDK's own timeout of 80 s.
  timeout: {attempt: 30s, total: 75s}
