# Proxies that send webhooks to customers' endpoints. All their state is in PostgreSQL, so any pod
# can go at any time. Each uses up to 5 connections.
#
#   kubectl create secret generic webhooks \
#     --from-literal=DATABASE_URL="$DATABASE_URL" --from-literal=API_TOKEN="$API_TOKEN"
#   kubectl exec deploy/webhooks -- retry-proxy deliveries list
apiVersion: apps/v1
kind: Deployment
metadata:
  name: webhooks
spec:
  replicas: 2
  selector:
    matchLabels: {app: webhooks}
  template:
    metadata:
      labels: {app: webhooks}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "9901"}
    spec:
      terminationGracePeriodSeconds: 40
      automountServiceAccountToken: false
      containers:
        - name: retry-proxy
          image: retry-proxy:0.2.0
          env:
            - {name: RETRY_PROXY_POLICY, value: /etc/retry-proxy/policy.yaml}
            - name: DATABASE_URL
              valueFrom:
                secretKeyRef: {name: webhooks, key: DATABASE_URL}
            - name: API_TOKEN
              valueFrom:
                secretKeyRef: {name: webhooks, key: API_TOKEN}
          volumeMounts:
            - {name: policy, mountPath: /etc/retry-proxy, readOnly: true}
          ports:
            - {name: proxy-admin, containerPort: 9901}
          startupProbe: {httpGet: {path: /readyz, port: 9901}, periodSeconds: 1, failureThreshold: 30}
          readinessProbe: {httpGet: {path: /readyz, port: 9901}, timeoutSeconds: 5}
          livenessProbe: {httpGet: {path: /healthz, port: 9901}, timeoutSeconds: 5}
          resources:
            requests: {cpu: 100m, memory: 128Mi}
            limits: {memory: 384Mi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            readOnlyRootFilesystem: true
            runAsNonRoot: true
            runAsUser: 65532
            seccompProfile: {type: RuntimeDefault}
      volumes:
        - name: policy
          configMap: {name: retry-proxy-webhooks}
