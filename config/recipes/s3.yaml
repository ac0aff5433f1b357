# Amazon S3 in one region, with the bucket in the path. The signature covers Host, so the client
# keeps S3's own name and uses this as its HTTP proxy. In boto3:
#   endpoint_url="http://s3.us-east-1.amazonaws.com",
#   config=Config(proxies={"http": "http://127.0.0.1:8080"}, s3={"addressing_style": "path"},
#                 retries={"total_max_attempts": 1})
upstream:
  url: https://s3.${AWS_REGION:-us-east-1}.amazonaws.com
  host_header: preserve
  forwarded_headers: off

defaults:
  retry:
    # S3 asks for InternalError to be retried.
    statuses: [500, 502, 503, 504]
    when:
      - &turned-away
        status: [400, 503]
        body: <Code>(RequestTimeout|SlowDown)<
        unprocessed: true
  backoff: {base: 200ms, max: 20s}
  # Answer before boto3's read timeout of 60 s. Time spent uploading does not count.
  timeout: {total: 55s}

routes:
  # A write may have worked despite a 500, and its second copy would then get a false 412.
  - name: create-only
    match: {methods: [PUT, POST, DELETE], headers: {if-none-match: "*"}}
    retry: {idempotent_methods: []}
  - name: compare-and-swap
    match: {methods: [PUT, POST, DELETE], headers: {if-match: "*"}}
    retry: {idempotent_methods: []}
  - name: writes
    match: {methods: [PUT, POST]}
    retry:
      # POSTs start and complete multipart uploads, and delete in bulk.
      idempotent_methods: [PUT, POST]
      when:
        - *turned-away
        # A copy or a completion can fail after its 200 was sent.
        - {status: 200, body: '<Error>\s*<Code>(InternalError|SlowDown|ServiceUnavailable)<'}
