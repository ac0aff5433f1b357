apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - deployment.yaml
components:
  - ../sidecar
configMapGenerator:
  - name: retry-proxy
    files: [policy.yaml]
    options:
      disableNameSuffixHash: true  # an edit is reloaded in place, and replaces no pod
