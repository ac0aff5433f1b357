# An app that sends webhooks through its sidecar. Each replica has its own volume, and so its own
# store. Before scaling down, let the last replica's backlog empty: no other will deliver it.
#
#   kubectl create secret generic webhooks --from-literal=secret="whsec_$(openssl rand -base64 32)"
#   kubectl exec sender-0 -c retry-proxy -- retry-proxy deliveries list
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: sender
spec:
  serviceName: sender
  replicas: 2
  selector:
    matchLabels: {app: sender}
  template:
    metadata:
      labels: {app: sender}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "9901"}
    spec:
      terminationGracePeriodSeconds: 40
      securityContext:
        fsGroup: 65532  # lets the proxy write to a new volume
        fsGroupChangePolicy: OnRootMismatch
      containers:
        - name: app
          image: your-app:1.0
          env:
            - {name: WEBHOOK_URL, value: "http://127.0.0.1:8080"}
          resources:
            requests: {cpu: 50m, memory: 64Mi}
      initContainers:
        - name: retry-proxy
          image: retry-proxy:0.2.0
          restartPolicy: Always  # it runs from before the app starts until after it has stopped
          env:
            - {name: RETRY_PROXY_POLICY, value: /etc/retry-proxy/policy.yaml}
            - name: WEBHOOK_SECRET
              valueFrom:
                secretKeyRef: {name: webhooks, key: secret}
          volumeMounts:
            - {name: policy, mountPath: /etc/retry-proxy, readOnly: true}
            - {name: store, mountPath: /var/lib/retry-proxy}
          ports:
            - {name: proxy-admin, containerPort: 9901}
          startupProbe: {httpGet: {path: /readyz, port: 9901}, periodSeconds: 1, failureThreshold: 30}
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
          configMap: {name: retry-proxy-deliveries}
  volumeClaimTemplates:
    - metadata:
        name: store
      spec:
        accessModes: [ReadWriteOnce]  # block storage; SQLite's log does not work over NFS
        resources:
          requests: {storage: 2Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: sender  # a StatefulSet needs one for its pods' names; it exposes nothing
spec:
  clusterIP: None
  selector: {app: sender}
