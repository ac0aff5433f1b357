apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - statefulset.yaml
configMapGenerator:
  - name: retry-proxy-deliveries
    files: [policy.yaml]
    options:
      disableNameSuffixHash: true  # so that an edit is a reload, and not a rollout
