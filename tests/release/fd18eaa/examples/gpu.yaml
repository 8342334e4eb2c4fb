# Three GPUs: one each for images, prompts and tokens. Speech is encoded on CPUs. Not yet run on a GPU.
apiVersion: quartet.dev/v1alpha1
kind: ModelDeployment
metadata:
  name: gpu-assistant
spec:
  device: cuda # each pod gets its GPU limit from dataParallel and tensorParallel; never write one
  models:
    - name: chat
      uri: hf://HuggingFaceTB/SmolVLM-Instruct
      transcribeWith: whisper
      maxContext: 8192
      kvCache: {size: 8Gi}
    - name: whisper
      uri: hf://openai/whisper-small
  visual: {replicas: 1}
  audio:
    device: cpu
    resources:
      requests: {cpu: 2, memory: 2Gi}
      limits: {cpu: 4}
  prefill: {replicas: 1}
  decode: {maxBatchSize: 128}
  gateway: {replicas: 2}
  podTemplate:
    spec:
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
