listen: 127.0.0.1:8080  # only this pod may use the proxy, and any credentials that it adds
admin: "[::]:9901"     # the kubelet probes the pod's address
upstream:
  url: http://app       # the Service in ../inbound; name your own
  host_header: rewrite  # or it would see the app's Host, 127.0.0.1:8080

shutdown:
  grace: 5s  # the app has gone by then
