# Several ranks in each pod. On the CPU they share the pod's cores; with `device: cuda`, each has a GPU.
apiVersion: quartet.dev/v1alpha1
kind: ModelDeployment
metadata:
  name: parallel
spec:
  device: cpu
  models:
    - {name: chat, uri: "hf://HuggingFaceTB/SmolVLM-256M-Instruct", imageDetail: low, transcribeWith: whisper}
    - {name: whisper, uri: "hf://openai/whisper-tiny"}
  visual: {tensorParallel: 2}  # one tower, cut in two
  audio: {dataParallel: 2}     # two whole encoders
  prefill: {tensorParallel: 3} # the language model has 9 heads and 3 KV heads
  decode: {replicas: 1}
