# Clients ask the Service `stable` for `chat`, and a tenth of their conversations go to `canary`.
# The canary's gateway takes the key in this Secret, and the stable one sends it:
#   kubectl create secret generic canary-key --from-literal=stable="$(openssl rand -hex 24)"
apiVersion: quartet.dev/v1alpha1
kind: ModelDeployment
metadata: {name: stable}
spec:
  device: cpu
  models:
    - {name: chat, uri: "hf://HuggingFaceTB/SmolLM2-135M-Instruct"}
  aliases:
    - name: chat
      to:
        - {model: chat, weight: 90}
        - {model: chat-v2, deployment: canary, keySecret: canary-key, weight: 10}
---
apiVersion: quartet.dev/v1alpha1
kind: ModelDeployment
metadata: {name: canary}
spec:
  device: cpu
  models:
    - {name: chat-v2, uri: "hf://HuggingFaceTB/SmolLM2-360M-Instruct"}
  gateway: {apiKeySecret: canary-key}
