# The proxy in front of an app: callers -> Service -> proxy :8080 -> app :8000.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: app
  labels: {retry-proxy/sidecar: "true"}
spec:
  replicas: 2
  selector:
    matchLabels: {app: app}
  template:
    metadata:
      labels: {app: app}
    spec:
      terminationGracePeriodSeconds: 50  # the app's preStop, and then its own shutdown
      initContainers:
        - name: retry-proxy  # the rest of it is in ../sidecar
          ports:
            - {name: proxy, containerPort: 8080}
          # Kubernetes stops a sidecar last, but callers must be drained while the app still runs.
          lifecycle:
            preStop:
              exec: {command: [sh, -c, kill -TERM 1]}
      containers:
        - name: app  # a flaky stand-in; put your own here
          image: retry-proxy:0.2.0
          args: [demo, --upstream-only, "[::]:8000"]
          startupProbe:
            tcpSocket: {port: 8000}
            periodSeconds: 1
            failureThreshold: 60
          lifecycle:
            preStop:
              sleep: {seconds: 30}  # shutdown.delay and shutdown.grace in policy.yaml
          resources:
            requests: {cpu: 50m, memory: 64Mi}
