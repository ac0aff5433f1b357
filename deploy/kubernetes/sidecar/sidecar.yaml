apiVersion: apps/v1
kind: Deployment
metadata:
  name: any
spec:
  template:
    spec:
      initContainers:
        - name: retry-proxy
          image: retry-proxy:0.2.0
          restartPolicy: Always  # a native sidecar: it starts before the app and stops after it
          env:
            - {name: RETRY_PROXY_POLICY, value: /etc/retry-proxy/policy.yaml}
          ports:
            # Scrape it by this name. A pod has one prometheus.io/port, and that is the app's.
            - {name: proxy-admin, containerPort: 9901}
          # No probe depends on the upstream, so the app may wait for the proxy.
          startupProbe:
            httpGet: {path: /readyz, port: 9901}
            periodSeconds: 1
            failureThreshold: 30
          readinessProbe:
            httpGet: {path: /readyz, port: 9901}
            periodSeconds: 5
            timeoutSeconds: 3
          livenessProbe:
            httpGet: {path: /healthz, port: 9901}
            periodSeconds: 10
            timeoutSeconds: 5
          resources:
            # No CPU limit: throttling would delay every request, and the proxy uses one core.
            requests: {cpu: 100m, memory: 128Mi}
            limits: {memory: 384Mi}
          securityContext:
            runAsNonRoot: true
            runAsUser: 65532
            runAsGroup: 65532
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            # The whole folder, as a subPath mount never sees an update.
            - {name: retry-proxy-policy, mountPath: /etc/retry-proxy, readOnly: true}
            - {name: retry-proxy-buffers, mountPath: /tmp}
      volumes:
        - name: retry-proxy-policy
          configMap: {name: retry-proxy}
        - name: retry-proxy-buffers
          emptyDir: {sizeLimit: 1200Mi}  # above limits.buffer_disk, or the pod may be evicted
