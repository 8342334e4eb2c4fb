# `make test-kind` fills in the path of the Hugging Face cache.
kind: Cluster
apiVersion: kind.x-k8s.io/v1alpha4
nodes:
  - role: control-plane
    extraMounts:
      - {hostPath: "HUB_CACHE", containerPath: "HUB_CACHE", readOnly: true}
