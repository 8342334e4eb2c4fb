# A photo and a spoken question in, an answer out: four worker pods and a gateway, on CPUs.
apiVersion: quartet.dev/v1alpha1
kind: ModelDeployment
metadata:
  name: assistant
spec:
  device: cpu
  models:
    - name: chat
      uri: hf://HuggingFaceTB/SmolVLM-256M-Instruct
      imageDetail: low # one tile an image, unless the request asks for more
      transcribeWith: whisper # turns input_audio into text for this model
    - name: whisper
      uri: hf://openai/whisper-tiny
  visual: {replicas: 1}
  audio: {replicas: 1}
  prefill: {replicas: 1}
  decode: {replicas: 1}
