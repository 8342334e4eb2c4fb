# Twelve models, with 3.3 GiB of weights, in one pod of half that. Each is loaded when a request needs it.
apiVersion: quartet.dev/v1alpha1
kind: ModelDeployment
metadata:
  name: many-models
spec:
  device: cpu
  models:
    - {name: chat, uri: "hf://HuggingFaceTB/SmolLM2-135M-Instruct", maxContext: 2048, priority: 1}
    - {name: chat-large, uri: "hf://HuggingFaceTB/SmolLM2-360M-Instruct", maxContext: 2048}
    - {name: vision, uri: "hf://HuggingFaceTB/SmolVLM-256M-Instruct", maxContext: 2048, imageDetail: low}
    - {name: whisper, uri: "hf://openai/whisper-tiny"}
    - {name: whisper-base, uri: "hf://openai/whisper-base"}
    - {name: embed, uri: "hf://sentence-transformers/all-MiniLM-L6-v2", pinned: true}
    - {name: embed-deeper, uri: "hf://sentence-transformers/all-MiniLM-L12-v2"}
    - {name: embed-e5, uri: "hf://intfloat/e5-small-v2"}
    - {name: embed-large, uri: "hf://sentence-transformers/all-mpnet-base-v2"}
    - {name: embed-multilingual, uri: "hf://sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"}
    - {name: rerank, uri: "hf://cross-encoder/ms-marco-MiniLM-L6-v2"}
    - {name: sentiment, uri: "hf://distilbert/distilbert-base-uncased-finetuned-sst-2-english"}
  decode: # the only role, so it runs every stage
    maxBatchSize: 16
    resources:
      requests: {memory: 1664Mi}
      limits: {memory: 1664Mi}
  memory:
    highWatermark: 0.8
    lowWatermark: 0.7
    minResidency: 10s
