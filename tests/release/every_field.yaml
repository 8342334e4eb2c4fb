# A resource that sets every field of the spec. record.py copies it into a release's folder. It is rendered, never run.
apiVersion: quartet.dev/v1alpha1
kind: ModelDeployment
metadata:
  name: every-field
spec:
  device: cpu
  gpuResourceName: example.com/gpu
  rolloutTimeout: 10m
  kvTransport: nixl
  suspend: true
  models:
    - name: chat
      uri: hf://org/chat/folder@v1
      task: chat
      pinned: true
      priority: 2
      imageDetail: low
      maxImagePixels: 1000000
      transcribeWith: ears
      speakWith: voice
      dtype: bfloat16
      quantization: int8
      unquantizedLayers: [lm_head]
      speculation: promptLookup
      maxContext: 4096
      kvCache: {size: 1Gi, dtype: float32, prefixSize: 512Mi, hostSize: 2Gi}
      chatTemplate: "{{ messages[-1].content }}"
      defaults: {sampling: checkpoint, truncate: true, allowSpecialTokens: true, vadFilter: false, chatTemplateKwargs: {enable_thinking: false}}
      adapters: [{name: legal, uri: "hf://org/legal-lora"}]
      maxLoadedAdapters: 4
    - {name: ears, uri: "pvc://models/ears", task: transcribe}
    - {name: voice, uri: "hf://org/voices/en/amy.onnx", task: speak}
  aliases:
    - name: default
      to: [{model: legal, weight: 10}, {model: chat, deployment: stable, keySecret: stable-key, weight: 90}]
  visual:
    autoscaling: {minReplicas: 0, maxReplicas: 3, targetQueue: 8, scaleDownDelay: 1m}
    dtype: float16
    quantization: int8
    embeddingCacheSize: 64Mi
  audio:
    autoscaling: {external: true}
  prefill: {replicas: 2}
  decode:
    replicas: 3
    device: cuda
    dataParallel: 2
    tensorParallel: 4
    nodes: 2
    maxBatchSize: 32
    maxWaiting: 100
    stallTimeout: 90s
    segmentTokens: 512
    admission: worstCase
    resources:
      requests: {cpu: 500m, memory: 4Gi, ephemeral-storage: 1Gi}
      limits: {cpu: 4, memory: 8Gi}
    podTemplate:
      spec:
        containers: [{name: main, env: [{name: QUARTET_PLAIN_CUDA, value: "1"}]}]
  storage:
    s3: {endpoint: "http://store:9000", region: eu-west-1, secret: s3-keys}
    oci: {pullSecret: registry, plainHttp: ["registry.local:5000"]}
  gateway:
    autoscaling: {minReplicas: 2, maxReplicas: 4, targetRequests: 64}
    apiKeySecret: api-keys
    isolateCaches: true
    callers: [{name: team-a, requestsPerMinute: 600, tokensPerMinute: 200000, priority: 1, models: [chat]}]
    holdTimeout: 2m
    fetchMedia: false
    allowedMediaHosts: [store.team.svc, "*.corp.example"]
    allowedOrigins: ["https://app.example"]
    service: {type: NodePort, annotations: {example.com/note: kept}}
    limits:
      bodySize: 32Mi
      jsonDepth: 32
      mediaItems: 8
      imagePixels: 50000000
      audioSeconds: 600
      transcriptionSeconds: 3600
      schemaSize: 64Ki
      speechCharacters: 4096
      choices: 16
      sessionDuration: 30m
      sessionIdleTimeout: 5m
      fetchTimeout: 5s
      fetchRedirects: 1
  memory: {highWatermark: 0.8, lowWatermark: 0.6, minResidency: 1m, idleUnloadAfter: 1h, gpuBudget: 20Gi}
  hub: {cacheClaim: hub-cache, offline: true, tokenSecret: hub-token, endpoint: "https://mirror.example"}
  tracing: {endpoint: "http://collector.example:4318", samplePercent: 10}
  podTemplate:
    metadata:
      labels: {example.com/team: a}
      annotations: {example.com/note: kept}
    spec:
      nodeSelector: {example.com/pool: models}
