# The smallest deployment: with one role listed, that pod runs every stage.
apiVersion: quartet.dev/v1alpha1
kind: ModelDeployment
metadata:
  name: one-pod
spec:
  device: cpu
  models:
    - uri: hf://HuggingFaceTB/SmolLM2-135M-Instruct # requests call it by this repository id
  decode:
    resources:
      requests: {cpu: 250m, memory: 1Gi}
      limits: {memory: 2Gi} # the KV cache is sized from this
