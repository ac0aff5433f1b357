listen: 127.0.0.1:8080  # whoever can reach this can have a webhook signed
admin: "[::]:9901"
upstream: https://receiver.example.com/webhooks

deliveries:
  store: /var/lib/retry-proxy/deliveries.db
  max_size: 1GiB  # half of the volume

defaults:
  deliver:
    sign_with: ${WEBHOOK_SECRET}

shutdown:
  grace: 10s  # an attempt that is cut off is made again after the restart
