# The proxy behind an app: app -> proxy 127.0.0.1:8080 -> the service that policy.yaml names.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: caller
  labels: {retry-proxy/sidecar: "true"}
spec:
  replicas: 1
  selector:
    matchLabels: {app: caller}
  template:
    metadata:
      labels: {app: caller}
    spec:
      # The proxy is told to stop only once the app has exited, so it serves the app's last calls.
      terminationGracePeriodSeconds: 35
      containers:
        - name: app
          image: your-app:1.0
          env:
            - {name: API_URL, value: "http://127.0.0.1:8080"}
          resources:
            requests: {cpu: 50m, memory: 64Mi}
