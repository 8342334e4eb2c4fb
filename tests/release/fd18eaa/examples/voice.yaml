# A photo and a spoken question in, a spoken answer out.
# The server's image must be built with PIPER=1, since piper-tts is under the GPL and is otherwise left out.
apiVersion: quartet.dev/v1alpha1
kind: ModelDeployment
metadata:
  name: voice
spec:
  device: cpu
  models:
    - name: chat
      uri: hf://HuggingFaceTB/SmolVLM-256M-Instruct
      imageDetail: low
      transcribeWith: whisper
      speakWith: voice # speaks the answer, when a request's modalities hold "audio"
    - name: whisper
      uri: hf://openai/whisper-tiny
    - name: voice
      uri: hf://rhasspy/piper-voices/en/en_US/ljspeech/medium # only this folder is downloaded
  visual: {replicas: 1}
  audio: {replicas: 1}
  prefill: {replicas: 1}
  decode: {replicas: 1}
