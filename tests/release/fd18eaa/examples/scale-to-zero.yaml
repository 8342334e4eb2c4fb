# Each role scales on its own work, and has no pod until a request needs it. Only the gateway always runs.
# First: kubectl create secret generic api-keys --from-literal=team="$(openssl rand -hex 24)"
apiVersion: quartet.dev/v1alpha1
kind: ModelDeployment
metadata:
  name: on-demand
spec:
  device: cpu
  models:
    - name: chat
      uri: hf://HuggingFaceTB/SmolVLM-256M-Instruct
      imageDetail: low
      transcribeWith: whisper
    - name: whisper
      uri: hf://openai/whisper-tiny
  # Without hub.cacheClaim, every pod that wakes downloads the models again.
  visual:
    autoscaling: {minReplicas: 0, maxReplicas: 2}
  audio:
    autoscaling: {minReplicas: 0, maxReplicas: 2}
  prefill:
    autoscaling: {minReplicas: 0, maxReplicas: 2}
  decode:
    autoscaling: {minReplicas: 0, maxReplicas: 2, scaleDownDelay: 15m}
  gateway:
    apiKeySecret: api-keys
