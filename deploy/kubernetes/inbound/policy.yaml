listen: "[::]:8080"
admin: "[::]:9901"  # the kubelet probes the pod's address
upstream: http://127.0.0.1:8000

# Behind an ingress, list its addresses, so that the app still learns who the client is.
# trusted_proxies: [10.0.0.0/8]

shutdown:
  delay: 5s  # requests keep coming until every node has dropped the pod from the Service
  grace: 25s
