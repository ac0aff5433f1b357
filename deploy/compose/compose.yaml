# A flaky service, the proxy in front of it, and callers that try both.
#
#   docker compose -f deploy/compose/compose.yaml up --build --attach callers
#
# The proxy is at http://127.0.0.1:8080 and its status page at http://127.0.0.1:9901.
name: retry-proxy-demo

x-container: &container
  build: ../..
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

services:
  flaky:
    <<: *container
    command: [demo, --upstream-only, "[::]:8000"]
    healthcheck: {disable: true}  # the image's own asks for a proxy

  proxy:
    <<: *container
    environment:
      RETRY_PROXY_POLICY: /etc/retry-proxy/policy.yaml
    volumes:
      - ./policy:/etc/retry-proxy:ro  # the folder, as editors replace a file when they save it
    tmpfs: [/tmp]
    ports: ["127.0.0.1:8080:8080", "127.0.0.1:9901:9901"]
    stop_grace_period: 30s  # above shutdown.grace

  callers:
    <<: *container
    entrypoint: [python, /callers.py]
    command: ["http://flaky:8000/", "http://proxy:8080/"]
    volumes:
      - ./callers.py:/callers.py:ro
    init: true
    healthcheck: {disable: true}
    depends_on:
      flaky: {condition: service_started}
      proxy: {condition: service_healthy}
