# A model that hears for itself, and Whisper for transcripts, with their encoders on a GPU that sleeps while nobody
# speaks. Not yet run on a GPU.
apiVersion: quartet.dev/v1alpha1
kind: ModelDeployment
metadata:
  name: listener
spec:
  models:
    - name: chat
      uri: hf://Qwen/Qwen2-Audio-7B-Instruct
    - name: whisper
      uri: hf://openai/whisper-large-v3-turbo
  audio:
    autoscaling: {minReplicas: 0, maxReplicas: 2}
  decode: {replicas: 1} # also computes the prompts
