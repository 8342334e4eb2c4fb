# One deployment for several teams. Each entry of the Secret is a caller:
#   kubectl create secret generic api-keys \
#     --from-literal=support="$(openssl rand -hex 24)" --from-literal=research="$(openssl rand -hex 24)"
apiVersion: quartet.dev/v1alpha1
kind: ModelDeployment
metadata: {name: teams}
spec:
  device: cpu
  models:
    - {name: chat, uri: "hf://HuggingFaceTB/SmolLM2-135M-Instruct"}
    - {name: embed, uri: "hf://sentence-transformers/all-MiniLM-L6-v2"}
  gateway:
    apiKeySecret: api-keys
    isolateCaches: true
    callers:
      - {name: support, priority: 1, models: [chat]}
      - {name: research, requestsPerMinute: 600, tokensPerMinute: 200000}
