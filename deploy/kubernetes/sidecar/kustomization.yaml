# Adds the proxy, as a native sidecar, to each Deployment labelled retry-proxy/sidecar: "true".
# The kustomization that uses this supplies the ConfigMap retry-proxy, with the key policy.yaml.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - path: sidecar.yaml
    target: {kind: Deployment, labelSelector: retry-proxy/sidecar=true}
