{{- if .Values.crd.install }}
# Generated from operator/quartet_operator/spec by `make generate`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  annotations:
    helm.sh/resource-policy: keep
  name: modeldeployments.quartet.dev
spec:
  group: quartet.dev
  names:
    kind: ModelDeployment
    plural: modeldeployments
    shortNames:
    - qmd
    singular: modeldeployment
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.conditions[?(@.type=="Ready")].status
      name: Ready
      type: string
    - jsonPath: .status.readyPods
      name: Pods
      type: string
    - jsonPath: .status.readyModels
      name: Models
      type: string
    - jsonPath: .status.conditions[?(@.type=="Ready")].reason
      name: Status
      type: string
    - jsonPath: .status.conditions[?(@.type=="Degraded")].status
      name: Degraded
      type: string
    - jsonPath: .status.residentModels
      name: Resident
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    - jsonPath: .status.url
      name: URL
      priority: 1
      type: string
    - jsonPath: .status.conditions[?(@.type=="Degraded")].message
      name: Message
      priority: 1
      type: string
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: Multimodal models behind one OpenAI-compatible Service.
        properties:
          apiVersion:
            type: string
          kind:
            type: string
          metadata:
            type: object
          spec:
            description: The models, and the pods that serve them.
            properties:
              audio:
                description: Pods that encode sound. Left out, prefill does, or else decode.
                properties:
                  autoscaling:
                    description: In place of `replicas`.
                    properties:
                      external:
                        default: false
                        description: Leave the Deployment's replicas to an HPA or KEDA.
                        type: boolean
                      maxReplicas:
                        description: The most pods.
                        maximum: 1000
                        minimum: 1
                        type: integer
                      minReplicas:
                        default: 1
                        description: The fewest pods. At 0, the gateway holds a request while its role is woken.
                        maximum: 1000
                        minimum: 0
                        type: integer
                      scaleDownDelay:
                        default: 5m
                        description: How long fewer pods must have been enough before any is stopped.
                        maxLength: 20
                        type: string
                        x-kubernetes-validations:
                        - message: must be a duration above zero, such as 90s or 1m30s
                          rule: self.matches(r'^(([0-9]+[hms])*[1-9][0-9]*[hms]([0-9]+[hms])*)$')
                      targetQueue:
                        default: 4
                        description: The files or requests that one pod should have in hand. Decode also scales to keep
                          its KV under 80% full.
                        maximum: 2147483647
                        minimum: 1
                        type: integer
                    type: object
                    x-kubernetes-validations:
                    - message: 'needs either a maxReplicas that is at least minReplicas, or external: true and nothing
                        else'
                      rule: 'self.external ? !has(self.maxReplicas) && self.minReplicas == 1 && self.targetQueue == 4
                        && self.scaleDownDelay == ''5m'' : has(self.maxReplicas) && self.minReplicas <= self.maxReplicas'
                  dataParallel:
                    default: 1
                    description: Copies of each model in a pod. On CUDA a pod gets `dataParallel` times `tensorParallel`
                      GPUs.
                    maximum: 64
                    minimum: 1
                    type: integer
                  device:
                    description: Overrides `spec.device` for this role.
                    enum:
                    - cpu
                    - cuda
                    type: string
                  dtype:
                    description: Overrides each model's `dtype` for its encoder.
                    enum:
                    - auto
                    - float32
                    - float16
                    - bfloat16
                    type: string
                  embeddingCacheSize:
                    description: 'Bytes of embeddings that each pod keeps for files that come again. Default: 256Mi or
                      5% of the pod''s memory, whichever is less.'
                    minimum: 0
                    pattern: ^[0-9]+(\.[0-9]+)?([kMGTP]|[KMGTP]i)?$
                    x-kubernetes-int-or-string: true
                  maxBatchSize:
                    description: In each group and for each model. For visual and audio, the tiles, images or windows
                      in one encoder pass (default 8, or fewer if they would take over 15% of the memory). For prefill
                      and decode, the requests running at once (default 64).
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                  maxWaiting:
                    default: 512
                    description: The most requests, or files, that wait for one model in one pod. More get a 429.
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                  podTemplate:
                    description: Merged over these pods as `kubectl patch` would, after `spec.podTemplate`.
                    properties:
                      metadata:
                        description: The pods' labels and annotations.
                        properties:
                          annotations:
                            additionalProperties:
                              type: string
                            description: Added to the pods' annotations.
                            type: object
                          labels:
                            additionalProperties:
                              type: string
                            description: Added to the pods' labels.
                            type: object
                        type: object
                      spec:
                        description: Any part of a native pod spec. The container is named `main`.
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                    type: object
                  quantization:
                    default: none
                    description: Of each model's encoder in this role.
                    enum:
                    - none
                    - int8
                    type: string
                  replicas:
                    default: 1
                    description: How many pods.
                    maximum: 1000
                    minimum: 1
                    type: integer
                  resources:
                    description: CPU and memory of each pod.
                    properties:
                      limits:
                        additionalProperties:
                          minimum: 0
                          pattern: ^[0-9]+(\.[0-9]+)?(m|[kMGTP]|[KMGTP]i)?$
                          x-kubernetes-int-or-string: true
                        description: The most that each pod may use. A worker sizes its threads by `cpu` and its caches
                          by `memory`.
                        maxProperties: 8
                        type: object
                        x-kubernetes-validations:
                        - message: takes cpu, memory and ephemeral-storage; GPUs follow from dataParallel and tensorParallel,
                            and other resources go in podTemplate
                          rule: self.all(name, name in ['cpu', 'memory', 'ephemeral-storage'])
                      requests:
                        additionalProperties:
                          minimum: 0
                          pattern: ^[0-9]+(\.[0-9]+)?(m|[kMGTP]|[KMGTP]i)?$
                          x-kubernetes-int-or-string: true
                        description: The `cpu`, `memory` and `ephemeral-storage` that the scheduler sets aside for each
                          pod.
                        maxProperties: 8
                        type: object
                        x-kubernetes-validations:
                        - message: takes cpu, memory and ephemeral-storage; GPUs follow from dataParallel and tensorParallel,
                            and other resources go in podTemplate
                          rule: self.all(name, name in ['cpu', 'memory', 'ephemeral-storage'])
                    type: object
                    x-kubernetes-validations:
                    - message: a request is above its limit
                      rule: '!has(self.requests) || !has(self.limits) || [''cpu'', ''memory'', ''ephemeral-storage''].all(name,
                        !(name in self.requests && name in self.limits) || !quantity(string(self.requests[name])).isGreaterThan(quantity(string(self.limits[name]))))'
                  stallTimeout:
                    default: 120s
                    description: Ranks that finish no step for this long are taken to hang, and are restarted. Loads get
                      more time.
                    maxLength: 20
                    type: string
                    x-kubernetes-validations:
                    - message: must be a duration above zero, such as 90s or 1m30s
                      rule: self.matches(r'^(([0-9]+[hms])*[1-9][0-9]*[hms]([0-9]+[hms])*)$')
                  tensorParallel:
                    default: 1
                    description: Ranks that share one copy of each model. A model that cannot be cut this many ways runs
                      whole on one.
                    maximum: 64
                    minimum: 1
                    type: integer
                type: object
                x-kubernetes-validations:
                - message: takes either replicas or autoscaling
                  rule: '!has(self.autoscaling) || self.replicas == 1'
              decode:
                description: Pods that generate tokens. Left out, the last listed role does. With no role listed, one
                  decode pod runs all.
                properties:
                  admission:
                    default: forecast
                    description: '`forecast` admits requests by the lengths of recent answers, and pauses some if that
                      was wrong. `worstCase` keeps room for each one''s whole segment.'
                    enum:
                    - forecast
                    - worstCase
                    type: string
                  autoscaling:
                    description: In place of `replicas`.
                    properties:
                      external:
                        default: false
                        description: Leave the Deployment's replicas to an HPA or KEDA.
                        type: boolean
                      maxReplicas:
                        description: The most pods.
                        maximum: 1000
                        minimum: 1
                        type: integer
                      minReplicas:
                        default: 1
                        description: The fewest pods. At 0, the gateway holds a request while its role is woken.
                        maximum: 1000
                        minimum: 0
                        type: integer
                      scaleDownDelay:
                        default: 5m
                        description: How long fewer pods must have been enough before any is stopped.
                        maxLength: 20
                        type: string
                        x-kubernetes-validations:
                        - message: must be a duration above zero, such as 90s or 1m30s
                          rule: self.matches(r'^(([0-9]+[hms])*[1-9][0-9]*[hms]([0-9]+[hms])*)$')
                      targetQueue:
                        default: 4
                        description: The files or requests that one pod should have in hand. Decode also scales to keep
                          its KV under 80% full.
                        maximum: 2147483647
                        minimum: 1
                        type: integer
                    type: object
                    x-kubernetes-validations:
                    - message: 'needs either a maxReplicas that is at least minReplicas, or external: true and nothing
                        else'
                      rule: 'self.external ? !has(self.maxReplicas) && self.minReplicas == 1 && self.targetQueue == 4
                        && self.scaleDownDelay == ''5m'' : has(self.maxReplicas) && self.minReplicas <= self.maxReplicas'
                  dataParallel:
                    default: 1
                    description: Copies of each model in a pod. On CUDA a pod gets `dataParallel` times `tensorParallel`
                      GPUs.
                    maximum: 64
                    minimum: 1
                    type: integer
                  device:
                    description: Overrides `spec.device` for this role.
                    enum:
                    - cpu
                    - cuda
                    type: string
                  maxBatchSize:
                    description: In each group and for each model. For visual and audio, the tiles, images or windows
                      in one encoder pass (default 8, or fewer if they would take over 15% of the memory). For prefill
                      and decode, the requests running at once (default 64).
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                  maxWaiting:
                    default: 512
                    description: The most requests, or files, that wait for one model in one pod. More get a 429.
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                  podTemplate:
                    description: Merged over these pods as `kubectl patch` would, after `spec.podTemplate`.
                    properties:
                      metadata:
                        description: The pods' labels and annotations.
                        properties:
                          annotations:
                            additionalProperties:
                              type: string
                            description: Added to the pods' annotations.
                            type: object
                          labels:
                            additionalProperties:
                              type: string
                            description: Added to the pods' labels.
                            type: object
                        type: object
                      spec:
                        description: Any part of a native pod spec. The container is named `main`.
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                    type: object
                  replicas:
                    default: 1
                    description: How many pods.
                    maximum: 1000
                    minimum: 1
                    type: integer
                  resources:
                    description: CPU and memory of each pod.
                    properties:
                      limits:
                        additionalProperties:
                          minimum: 0
                          pattern: ^[0-9]+(\.[0-9]+)?(m|[kMGTP]|[KMGTP]i)?$
                          x-kubernetes-int-or-string: true
                        description: The most that each pod may use. A worker sizes its threads by `cpu` and its caches
                          by `memory`.
                        maxProperties: 8
                        type: object
                        x-kubernetes-validations:
                        - message: takes cpu, memory and ephemeral-storage; GPUs follow from dataParallel and tensorParallel,
                            and other resources go in podTemplate
                          rule: self.all(name, name in ['cpu', 'memory', 'ephemeral-storage'])
                      requests:
                        additionalProperties:
                          minimum: 0
                          pattern: ^[0-9]+(\.[0-9]+)?(m|[kMGTP]|[KMGTP]i)?$
                          x-kubernetes-int-or-string: true
                        description: The `cpu`, `memory` and `ephemeral-storage` that the scheduler sets aside for each
                          pod.
                        maxProperties: 8
                        type: object
                        x-kubernetes-validations:
                        - message: takes cpu, memory and ephemeral-storage; GPUs follow from dataParallel and tensorParallel,
                            and other resources go in podTemplate
                          rule: self.all(name, name in ['cpu', 'memory', 'ephemeral-storage'])
                    type: object
                    x-kubernetes-validations:
                    - message: a request is above its limit
                      rule: '!has(self.requests) || !has(self.limits) || [''cpu'', ''memory'', ''ephemeral-storage''].all(name,
                        !(name in self.requests && name in self.limits) || !quantity(string(self.requests[name])).isGreaterThan(quantity(string(self.limits[name]))))'
                  segmentTokens:
                    default: 2048
                    description: A generation is given room for at most this many tokens at a time. Clients see one stream.
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                  stallTimeout:
                    default: 120s
                    description: Ranks that finish no step for this long are taken to hang, and are restarted. Loads get
                      more time.
                    maxLength: 20
                    type: string
                    x-kubernetes-validations:
                    - message: must be a duration above zero, such as 90s or 1m30s
                      rule: self.matches(r'^(([0-9]+[hms])*[1-9][0-9]*[hms]([0-9]+[hms])*)$')
                  tensorParallel:
                    default: 1
                    description: Ranks that share one copy of each model. A model that cannot be cut this many ways runs
                      whole on one.
                    maximum: 64
                    minimum: 1
                    type: integer
                type: object
                x-kubernetes-validations:
                - message: takes either replicas or autoscaling
                  rule: '!has(self.autoscaling) || self.replicas == 1'
              device:
                default: cuda
                description: Where the workers compute. It also chooses their image.
                enum:
                - cpu
                - cuda
                type: string
              gateway:
                description: Pods that take requests and route them to the workers.
                properties:
                  allowedMediaHosts:
                    default: []
                    description: Names, `*.domains`, addresses and CIDR blocks that may be fetched from although they
                      are not public.
                    items:
                      maxLength: 253
                      type: string
                      x-kubernetes-validations:
                      - message: must be a host's name in lower case, *.domain, an address or a CIDR block, with no scheme
                          or port
                        rule: self.matches(r'^((\*\.)?([a-z0-9]([-a-z0-9]*[a-z0-9])?\.)*[a-z]([-a-z0-9]*[a-z0-9])?)$')
                          || isIP(self) || isCIDR(self)
                    maxItems: 64
                    type: array
                  apiKeySecret:
                    description: 'A Secret in which each line of each value is an API key. Default: no key is asked for.'
                    maxLength: 253
                    type: string
                    x-kubernetes-validations:
                    - message: must be the name of an object in the same namespace
                      rule: self.matches(r'^([a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*)$')
                  fetchMedia:
                    default: true
                    description: Fetch the images and recordings that requests name by an http or https URL.
                    type: boolean
                  holdTimeout:
                    default: 5m
                    description: How long a request waits for a role that has no pod, or for a model's first load.
                    maxLength: 20
                    type: string
                    x-kubernetes-validations:
                    - message: must be a duration above zero, such as 90s or 1m30s
                      rule: self.matches(r'^(([0-9]+[hms])*[1-9][0-9]*[hms]([0-9]+[hms])*)$')
                  limits:
                    description: The most that one request may ask for.
                    properties:
                      audioSeconds:
                        default: 1800
                        description: Seconds of a recording in a chat request, as decoded.
                        maximum: 2147483647
                        minimum: 1
                        type: integer
                      bodySize:
                        default: 64Mi
                        description: A request's body, together with the files that it names by URL.
                        minimum: 1
                        pattern: ^([1-9][0-9]*(\.[0-9]+)?|0\.0*[1-9][0-9]*)([kMGTP]|[KMGTP]i)?$
                        x-kubernetes-int-or-string: true
                      choices:
                        default: 128
                        description: 'Answers to one request: `n`, times the number of prompts.'
                        maximum: 4096
                        minimum: 1
                        type: integer
                      fetchRedirects:
                        default: 3
                        description: Redirects that one fetch follows.
                        maximum: 20
                        minimum: 0
                        type: integer
                      fetchTimeout:
                        default: 10s
                        description: The time to fetch one file by URL, redirects included.
                        maxLength: 20
                        type: string
                        x-kubernetes-validations:
                        - message: must be a duration above zero, such as 90s or 1m30s
                          rule: self.matches(r'^(([0-9]+[hms])*[1-9][0-9]*[hms]([0-9]+[hms])*)$')
                      imagePixels:
                        default: 128000000
                        description: Pixels in an image, as its header gives them.
                        maximum: 2147483647
                        minimum: 1
                        type: integer
                      jsonDepth:
                        default: 64
                        description: Levels of nesting in a JSON body.
                        maximum: 200
                        minimum: 8
                        type: integer
                      mediaItems:
                        default: 32
                        description: Images and recordings in a chat request.
                        maximum: 4096
                        minimum: 0
                        type: integer
                      schemaSize:
                        default: 256Ki
                        description: A request's `tools` and `response_format` together, as compact JSON.
                        minimum: 1
                        pattern: ^([1-9][0-9]*(\.[0-9]+)?|0\.0*[1-9][0-9]*)([kMGTP]|[KMGTP]i)?$
                        x-kubernetes-int-or-string: true
                      speechCharacters:
                        default: 16384
                        description: Characters of a text to speak.
                        maximum: 2147483647
                        minimum: 1
                        type: integer
                      transcriptionSeconds:
                        default: 14400
                        description: Seconds of a recording to transcribe or translate. Memory does not grow with it.
                        maximum: 2147483647
                        minimum: 1
                        type: integer
                    type: object
                  podTemplate:
                    description: Merged over these pods as `kubectl patch` would, after `spec.podTemplate`.
                    properties:
                      metadata:
                        description: The pods' labels and annotations.
                        properties:
                          annotations:
                            additionalProperties:
                              type: string
                            description: Added to the pods' annotations.
                            type: object
                          labels:
                            additionalProperties:
                              type: string
                            description: Added to the pods' labels.
                            type: object
                        type: object
                      spec:
                        description: Any part of a native pod spec. The container is named `main`.
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                    type: object
                  replicas:
                    default: 1
                    description: How many pods.
                    maximum: 1000
                    minimum: 1
                    type: integer
                  resources:
                    description: CPU and memory of each pod.
                    properties:
                      limits:
                        additionalProperties:
                          minimum: 0
                          pattern: ^[0-9]+(\.[0-9]+)?(m|[kMGTP]|[KMGTP]i)?$
                          x-kubernetes-int-or-string: true
                        description: The most that each pod may use. A worker sizes its threads by `cpu` and its caches
                          by `memory`.
                        maxProperties: 8
                        type: object
                        x-kubernetes-validations:
                        - message: takes cpu, memory and ephemeral-storage; GPUs follow from dataParallel and tensorParallel,
                            and other resources go in podTemplate
                          rule: self.all(name, name in ['cpu', 'memory', 'ephemeral-storage'])
                      requests:
                        additionalProperties:
                          minimum: 0
                          pattern: ^[0-9]+(\.[0-9]+)?(m|[kMGTP]|[KMGTP]i)?$
                          x-kubernetes-int-or-string: true
                        description: The `cpu`, `memory` and `ephemeral-storage` that the scheduler sets aside for each
                          pod.
                        maxProperties: 8
                        type: object
                        x-kubernetes-validations:
                        - message: takes cpu, memory and ephemeral-storage; GPUs follow from dataParallel and tensorParallel,
                            and other resources go in podTemplate
                          rule: self.all(name, name in ['cpu', 'memory', 'ephemeral-storage'])
                    type: object
                    x-kubernetes-validations:
                    - message: a request is above its limit
                      rule: '!has(self.requests) || !has(self.limits) || [''cpu'', ''memory'', ''ephemeral-storage''].all(name,
                        !(name in self.requests && name in self.limits) || !quantity(string(self.requests[name])).isGreaterThan(quantity(string(self.limits[name]))))'
                  service:
                    description: The Service that clients call. It has the resource's name, on port 80.
                    properties:
                      annotations:
                        additionalProperties:
                          type: string
                        description: Added to the Service's annotations.
                        type: object
                      type:
                        default: ClusterIP
                        description: The Service's type.
                        enum:
                        - ClusterIP
                        - NodePort
                        - LoadBalancer
                        type: string
                    type: object
                type: object
              gpuResourceName:
                default: nvidia.com/gpu
                description: The resource that GPUs are counted in.
                maxLength: 253
                type: string
                x-kubernetes-validations:
                - message: must be an extended resource, such as nvidia.com/gpu
                  rule: self.matches(r'^([a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*/[A-Za-z0-9][-A-Za-z0-9_.]*)$')
              hub:
                description: How workers reach the Hugging Face hub, for `hf://` models.
                properties:
                  cacheClaim:
                    description: 'A PersistentVolumeClaim that holds the hub''s cache, shared by the workers. Default:
                      an emptyDir in each pod.'
                    maxLength: 253
                    type: string
                    x-kubernetes-validations:
                    - message: must be the name of an object in the same namespace
                      rule: self.matches(r'^([a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*)$')
                  endpoint:
                    description: The URL of a mirror of the hub.
                    maxLength: 512
                    type: string
                    x-kubernetes-validations:
                    - message: must be an http or https URL
                      rule: self.matches(r'^(https?://[^ /]+(/[^ ]*)?)$')
                  offline:
                    default: false
                    description: Use only what is in the cache, and mount it read-only.
                    type: boolean
                  tokenSecret:
                    description: A Secret whose key `token` holds a Hugging Face token, for gated and private models.
                    maxLength: 253
                    type: string
                    x-kubernetes-validations:
                    - message: must be the name of an object in the same namespace
                      rule: self.matches(r'^([a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*)$')
                type: object
              memory:
                description: When models are evicted and reloaded. Pods follow a change without restarting.
                properties:
                  gpuBudget:
                    description: 'Bytes that a pod may use of each of its GPUs. Default: the whole device.'
                    minimum: 1
                    pattern: ^([1-9][0-9]*(\.[0-9]+)?|0\.0*[1-9][0-9]*)([kMGTP]|[KMGTP]i)?$
                    x-kubernetes-int-or-string: true
                  highWatermark:
                    default: 0.9
                    description: Above this share of a pod's budget, at most 0.95, the operator has optional memory released,
                      and then evicts.
                    type: number
                    x-kubernetes-validations:
                    - message: must be a share above 0 and at most 0.95
                      rule: self > 0.0 && self <= 0.95
                  idleUnloadAfter:
                    description: 'Evict a model that has had no request for this long, even if there is room. Default:
                      never.'
                    maxLength: 20
                    type: string
                    x-kubernetes-validations:
                    - message: must be a duration above zero, such as 90s or 1m30s
                      rule: self.matches(r'^(([0-9]+[hms])*[1-9][0-9]*[hms]([0-9]+[hms])*)$')
                  lowWatermark:
                    default: 0.75
                    description: It evicts down to this share, and reloads models up to it.
                    type: number
                    x-kubernetes-validations:
                    - message: must be a share above 0 and at most 0.95
                      rule: self > 0.0 && self <= 0.95
                  minResidency:
                    default: 30s
                    description: How long a model stays once loaded, unless it is idle and a request needs its room. Room
                      must last as long before a model is reloaded.
                    maxLength: 20
                    type: string
                    x-kubernetes-validations:
                    - message: must be a duration above zero, such as 90s or 1m30s
                      rule: self.matches(r'^(([0-9]+[hms])*[1-9][0-9]*[hms]([0-9]+[hms])*)$')
                type: object
                x-kubernetes-validations:
                - message: lowWatermark must be below highWatermark; they are 0.75 and 0.9 unless set
                  rule: self.lowWatermark < self.highWatermark
              models:
                description: The models to serve. Every worker loads its own part of those that fit, and of the others
                  on demand. Pods follow a change without restarting, except that of a listed model's `uri`, or one that
                  needs another claim.
                items:
                  properties:
                    chatTemplate:
                      description: A Jinja template that replaces the checkpoint's.
                      maxLength: 65536
                      minLength: 1
                      type: string
                    dtype:
                      default: auto
                      description: The width of the weights. On the CPU, `auto` is the narrowest width that holds them
                        exactly, and sums are always float32. On CUDA it is the checkpoint's.
                      enum:
                      - auto
                      - float32
                      - float16
                      - bfloat16
                      type: string
                    imageDetail:
                      default: high
                      description: The detail of images whose request names none. `low` is one tile an image.
                      enum:
                      - low
                      - high
                      type: string
                    kvCache:
                      description: The model's cache of keys and values.
                      properties:
                        dtype:
                          default: auto
                          description: The width of cached keys and values. `auto` is float16 on the CPU, and the model's
                            dtype on CUDA.
                          enum:
                          - auto
                          - float32
                          - float16
                          - bfloat16
                          type: string
                        hostSize:
                          default: 0
                          description: Bytes of the host's memory, in each group, for the prefixes that the cache drops.
                          minimum: 0
                          pattern: ^[0-9]+(\.[0-9]+)?([kMGTP]|[KMGTP]i)?$
                          x-kubernetes-int-or-string: true
                        prefixSize:
                          description: 'How much of it may keep the prefixes of finished requests; 0 for none. Default:
                            all of it on CUDA or when `size` is set, and otherwise one full context or 8,192 tokens, whichever
                            is more.'
                          minimum: 0
                          pattern: ^[0-9]+(\.[0-9]+)?([kMGTP]|[KMGTP]i)?$
                          x-kubernetes-int-or-string: true
                        size:
                          description: 'Bytes of KV cache for this model in each `dataParallel` group of prefill and decode.
                            Default: sized from the pod''s memory.'
                          minimum: 1
                          pattern: ^([1-9][0-9]*(\.[0-9]+)?|0\.0*[1-9][0-9]*)([kMGTP]|[KMGTP]i)?$
                          x-kubernetes-int-or-string: true
                      type: object
                    maxContext:
                      description: 'The most tokens in a prompt and its answer together. Default: the model''s own limit.'
                      maximum: 2147483647
                      minimum: 1
                      type: integer
                    maxImagePixels:
                      description: 'Larger images are shrunk to this many pixels before the model''s own processing. Default:
                        no limit.'
                      maximum: 2147483647
                      minimum: 1
                      type: integer
                    name:
                      description: 'What requests call the model. Default: the URI without its scheme and revision, so
                        the repository id.'
                      maxLength: 256
                      minLength: 1
                      type: string
                    pinned:
                      default: false
                      description: Always keep it in memory.
                      type: boolean
                    priority:
                      default: 0
                      description: A model with a higher one is loaded sooner and evicted later.
                      maximum: 2147483647
                      minimum: -2147483648
                      type: integer
                    quantization:
                      default: none
                      description: '`int8` rounds the language model''s weights as they are loaded. The encoders have
                        a field of their own.'
                      enum:
                      - none
                      - int8
                      type: string
                    speakWith:
                      description: Another model of this list, which speaks this one's answers when a request asks for
                        audio.
                      maxLength: 256
                      minLength: 1
                      type: string
                    speculation:
                      default: none
                      description: '`promptLookup` guesses tokens from earlier ones, which speeds up answers that repeat
                        their prompt.'
                      enum:
                      - none
                      - promptLookup
                      type: string
                    task:
                      description: 'What the model is for. Default: found from its config.'
                      enum:
                      - chat
                      - transcribe
                      - speak
                      - embed
                      - rerank
                      - classify
                      type: string
                    transcribeWith:
                      description: Another model of this list, which turns `input_audio` into text for this one.
                      maxLength: 256
                      minLength: 1
                      type: string
                    unquantizedLayers:
                      default: []
                      description: 'Layers that no `quantization` touches, such as `lm_head`, `layers.0` or `mlp.*_proj`:
                        any run of the dotted parts of a tensor''s name, with `*` for any text.'
                      items:
                        maxLength: 256
                        minLength: 1
                        type: string
                      maxItems: 64
                      type: array
                    uri:
                      description: 'Where the checkpoint is: `hf://repo[/folder][@revision]`, `pvc://claim/path` on a
                        cluster, or `file:///path` locally. For a Piper voice, its folder or its `.onnx` file.'
                      maxLength: 512
                      type: string
                      x-kubernetes-validations:
                      - message: must be hf://repo, hf://repo/folder, either with @revision, pvc://claim/path or file:///path
                        rule: self.matches(r'^(hf://[A-Za-z0-9_][-A-Za-z0-9_.]*(/[A-Za-z0-9_][-A-Za-z0-9_.]*)*/?(@[-A-Za-z0-9_./]+)?|pvc://[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*(/.*)?|file:///.*)$')
                      - message: must not contain /../
                        rule: '!(self + ''/'').contains(''/../'')'
                      - message: file:// works only with `quartet serve`; on a cluster, use pvc://claim/path
                        rule: '!self.startsWith(''file://'')'
                  required:
                  - uri
                  type: object
                maxItems: 64
                minItems: 1
                type: array
                x-kubernetes-validations:
                - message: two models have the same name; give each its own
                  rule: 'self.all(a, self.exists_one(b, (has(a.name) ? a.name : a.uri.find(''//[^@]*'').substring(2))
                    == (has(b.name) ? b.name : b.uri.find(''//[^@]*'').substring(2))))'
                - message: transcribeWith must name another model of this list
                  rule: 'self.all(a, !has(a.transcribeWith) || a.transcribeWith != (has(a.name) ? a.name : a.uri.find(''//[^@]*'').substring(2))
                    && self.exists(b, a.transcribeWith == (has(b.name) ? b.name : b.uri.find(''//[^@]*'').substring(2))))'
                - message: speakWith must name another model of this list
                  rule: 'self.all(a, !has(a.speakWith) || a.speakWith != (has(a.name) ? a.name : a.uri.find(''//[^@]*'').substring(2))
                    && self.exists(b, a.speakWith == (has(b.name) ? b.name : b.uri.find(''//[^@]*'').substring(2))))'
              podTemplate:
                description: Merged over every pod, the gateway's too, as `kubectl patch` would.
                properties:
                  metadata:
                    description: The pods' labels and annotations.
                    properties:
                      annotations:
                        additionalProperties:
                          type: string
                        description: Added to the pods' annotations.
                        type: object
                      labels:
                        additionalProperties:
                          type: string
                        description: Added to the pods' labels.
                        type: object
                    type: object
                  spec:
                    description: Any part of a native pod spec. The container is named `main`.
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                type: object
              prefill:
                description: Pods that read prompts. Left out, decode does.
                properties:
                  autoscaling:
                    description: In place of `replicas`.
                    properties:
                      external:
                        default: false
                        description: Leave the Deployment's replicas to an HPA or KEDA.
                        type: boolean
                      maxReplicas:
                        description: The most pods.
                        maximum: 1000
                        minimum: 1
                        type: integer
                      minReplicas:
                        default: 1
                        description: The fewest pods. At 0, the gateway holds a request while its role is woken.
                        maximum: 1000
                        minimum: 0
                        type: integer
                      scaleDownDelay:
                        default: 5m
                        description: How long fewer pods must have been enough before any is stopped.
                        maxLength: 20
                        type: string
                        x-kubernetes-validations:
                        - message: must be a duration above zero, such as 90s or 1m30s
                          rule: self.matches(r'^(([0-9]+[hms])*[1-9][0-9]*[hms]([0-9]+[hms])*)$')
                      targetQueue:
                        default: 4
                        description: The files or requests that one pod should have in hand. Decode also scales to keep
                          its KV under 80% full.
                        maximum: 2147483647
                        minimum: 1
                        type: integer
                    type: object
                    x-kubernetes-validations:
                    - message: 'needs either a maxReplicas that is at least minReplicas, or external: true and nothing
                        else'
                      rule: 'self.external ? !has(self.maxReplicas) && self.minReplicas == 1 && self.targetQueue == 4
                        && self.scaleDownDelay == ''5m'' : has(self.maxReplicas) && self.minReplicas <= self.maxReplicas'
                  dataParallel:
                    default: 1
                    description: Copies of each model in a pod. On CUDA a pod gets `dataParallel` times `tensorParallel`
                      GPUs.
                    maximum: 64
                    minimum: 1
                    type: integer
                  device:
                    description: Overrides `spec.device` for this role.
                    enum:
                    - cpu
                    - cuda
                    type: string
                  maxBatchSize:
                    description: In each group and for each model. For visual and audio, the tiles, images or windows
                      in one encoder pass (default 8, or fewer if they would take over 15% of the memory). For prefill
                      and decode, the requests running at once (default 64).
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                  maxWaiting:
                    default: 512
                    description: The most requests, or files, that wait for one model in one pod. More get a 429.
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                  podTemplate:
                    description: Merged over these pods as `kubectl patch` would, after `spec.podTemplate`.
                    properties:
                      metadata:
                        description: The pods' labels and annotations.
                        properties:
                          annotations:
                            additionalProperties:
                              type: string
                            description: Added to the pods' annotations.
                            type: object
                          labels:
                            additionalProperties:
                              type: string
                            description: Added to the pods' labels.
                            type: object
                        type: object
                      spec:
                        description: Any part of a native pod spec. The container is named `main`.
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                    type: object
                  replicas:
                    default: 1
                    description: How many pods.
                    maximum: 1000
                    minimum: 1
                    type: integer
                  resources:
                    description: CPU and memory of each pod.
                    properties:
                      limits:
                        additionalProperties:
                          minimum: 0
                          pattern: ^[0-9]+(\.[0-9]+)?(m|[kMGTP]|[KMGTP]i)?$
                          x-kubernetes-int-or-string: true
                        description: The most that each pod may use. A worker sizes its threads by `cpu` and its caches
                          by `memory`.
                        maxProperties: 8
                        type: object
                        x-kubernetes-validations:
                        - message: takes cpu, memory and ephemeral-storage; GPUs follow from dataParallel and tensorParallel,
                            and other resources go in podTemplate
                          rule: self.all(name, name in ['cpu', 'memory', 'ephemeral-storage'])
                      requests:
                        additionalProperties:
                          minimum: 0
                          pattern: ^[0-9]+(\.[0-9]+)?(m|[kMGTP]|[KMGTP]i)?$
                          x-kubernetes-int-or-string: true
                        description: The `cpu`, `memory` and `ephemeral-storage` that the scheduler sets aside for each
                          pod.
                        maxProperties: 8
                        type: object
                        x-kubernetes-validations:
                        - message: takes cpu, memory and ephemeral-storage; GPUs follow from dataParallel and tensorParallel,
                            and other resources go in podTemplate
                          rule: self.all(name, name in ['cpu', 'memory', 'ephemeral-storage'])
                    type: object
                    x-kubernetes-validations:
                    - message: a request is above its limit
                      rule: '!has(self.requests) || !has(self.limits) || [''cpu'', ''memory'', ''ephemeral-storage''].all(name,
                        !(name in self.requests && name in self.limits) || !quantity(string(self.requests[name])).isGreaterThan(quantity(string(self.limits[name]))))'
                  stallTimeout:
                    default: 120s
                    description: Ranks that finish no step for this long are taken to hang, and are restarted. Loads get
                      more time.
                    maxLength: 20
                    type: string
                    x-kubernetes-validations:
                    - message: must be a duration above zero, such as 90s or 1m30s
                      rule: self.matches(r'^(([0-9]+[hms])*[1-9][0-9]*[hms]([0-9]+[hms])*)$')
                  tensorParallel:
                    default: 1
                    description: Ranks that share one copy of each model. A model that cannot be cut this many ways runs
                      whole on one.
                    maximum: 64
                    minimum: 1
                    type: integer
                type: object
                x-kubernetes-validations:
                - message: takes either replicas or autoscaling
                  rule: '!has(self.autoscaling) || self.replicas == 1'
              rolloutTimeout:
                default: 30m
                description: A new version is rolled back if this long passes without another of its pods becoming ready.
                maxLength: 20
                type: string
                x-kubernetes-validations:
                - message: must be a duration above zero, such as 90s or 1m30s
                  rule: self.matches(r'^(([0-9]+[hms])*[1-9][0-9]*[hms]([0-9]+[hms])*)$')
              tracing:
                description: 'Where the pods send OpenTelemetry traces. Default: nowhere.'
                properties:
                  endpoint:
                    description: The base URL of a collector that takes OTLP over HTTP, such as `http://collector.monitoring:4318`.
                    maxLength: 512
                    type: string
                    x-kubernetes-validations:
                    - message: must be an http or https URL
                      rule: self.matches(r'^(https?://[^ /]+(/[^ ]*)?)$')
                  samplePercent:
                    default: 100
                    description: Of the requests whose callers have not decided, how many are traced.
                    maximum: 100
                    minimum: 0
                    type: integer
                required:
                - endpoint
                type: object
              visual:
                description: Pods that encode images. Left out, prefill does, or else decode.
                properties:
                  autoscaling:
                    description: In place of `replicas`.
                    properties:
                      external:
                        default: false
                        description: Leave the Deployment's replicas to an HPA or KEDA.
                        type: boolean
                      maxReplicas:
                        description: The most pods.
                        maximum: 1000
                        minimum: 1
                        type: integer
                      minReplicas:
                        default: 1
                        description: The fewest pods. At 0, the gateway holds a request while its role is woken.
                        maximum: 1000
                        minimum: 0
                        type: integer
                      scaleDownDelay:
                        default: 5m
                        description: How long fewer pods must have been enough before any is stopped.
                        maxLength: 20
                        type: string
                        x-kubernetes-validations:
                        - message: must be a duration above zero, such as 90s or 1m30s
                          rule: self.matches(r'^(([0-9]+[hms])*[1-9][0-9]*[hms]([0-9]+[hms])*)$')
                      targetQueue:
                        default: 4
                        description: The files or requests that one pod should have in hand. Decode also scales to keep
                          its KV under 80% full.
                        maximum: 2147483647
                        minimum: 1
                        type: integer
                    type: object
                    x-kubernetes-validations:
                    - message: 'needs either a maxReplicas that is at least minReplicas, or external: true and nothing
                        else'
                      rule: 'self.external ? !has(self.maxReplicas) && self.minReplicas == 1 && self.targetQueue == 4
                        && self.scaleDownDelay == ''5m'' : has(self.maxReplicas) && self.minReplicas <= self.maxReplicas'
                  dataParallel:
                    default: 1
                    description: Copies of each model in a pod. On CUDA a pod gets `dataParallel` times `tensorParallel`
                      GPUs.
                    maximum: 64
                    minimum: 1
                    type: integer
                  device:
                    description: Overrides `spec.device` for this role.
                    enum:
                    - cpu
                    - cuda
                    type: string
                  dtype:
                    description: Overrides each model's `dtype` for its encoder.
                    enum:
                    - auto
                    - float32
                    - float16
                    - bfloat16
                    type: string
                  embeddingCacheSize:
                    description: 'Bytes of embeddings that each pod keeps for files that come again. Default: 256Mi or
                      5% of the pod''s memory, whichever is less.'
                    minimum: 0
                    pattern: ^[0-9]+(\.[0-9]+)?([kMGTP]|[KMGTP]i)?$
                    x-kubernetes-int-or-string: true
                  maxBatchSize:
                    description: In each group and for each model. For visual and audio, the tiles, images or windows
                      in one encoder pass (default 8, or fewer if they would take over 15% of the memory). For prefill
                      and decode, the requests running at once (default 64).
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                  maxWaiting:
                    default: 512
                    description: The most requests, or files, that wait for one model in one pod. More get a 429.
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                  podTemplate:
                    description: Merged over these pods as `kubectl patch` would, after `spec.podTemplate`.
                    properties:
                      metadata:
                        description: The pods' labels and annotations.
                        properties:
                          annotations:
                            additionalProperties:
                              type: string
                            description: Added to the pods' annotations.
                            type: object
                          labels:
                            additionalProperties:
                              type: string
                            description: Added to the pods' labels.
                            type: object
                        type: object
                      spec:
                        description: Any part of a native pod spec. The container is named `main`.
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                    type: object
                  quantization:
                    default: none
                    description: Of each model's encoder in this role.
                    enum:
                    - none
                    - int8
                    type: string
                  replicas:
                    default: 1
                    description: How many pods.
                    maximum: 1000
                    minimum: 1
                    type: integer
                  resources:
                    description: CPU and memory of each pod.
                    properties:
                      limits:
                        additionalProperties:
                          minimum: 0
                          pattern: ^[0-9]+(\.[0-9]+)?(m|[kMGTP]|[KMGTP]i)?$
                          x-kubernetes-int-or-string: true
                        description: The most that each pod may use. A worker sizes its threads by `cpu` and its caches
                          by `memory`.
                        maxProperties: 8
                        type: object
                        x-kubernetes-validations:
                        - message: takes cpu, memory and ephemeral-storage; GPUs follow from dataParallel and tensorParallel,
                            and other resources go in podTemplate
                          rule: self.all(name, name in ['cpu', 'memory', 'ephemeral-storage'])
                      requests:
                        additionalProperties:
                          minimum: 0
                          pattern: ^[0-9]+(\.[0-9]+)?(m|[kMGTP]|[KMGTP]i)?$
                          x-kubernetes-int-or-string: true
                        description: The `cpu`, `memory` and `ephemeral-storage` that the scheduler sets aside for each
                          pod.
                        maxProperties: 8
                        type: object
                        x-kubernetes-validations:
                        - message: takes cpu, memory and ephemeral-storage; GPUs follow from dataParallel and tensorParallel,
                            and other resources go in podTemplate
                          rule: self.all(name, name in ['cpu', 'memory', 'ephemeral-storage'])
                    type: object
                    x-kubernetes-validations:
                    - message: a request is above its limit
                      rule: '!has(self.requests) || !has(self.limits) || [''cpu'', ''memory'', ''ephemeral-storage''].all(name,
                        !(name in self.requests && name in self.limits) || !quantity(string(self.requests[name])).isGreaterThan(quantity(string(self.limits[name]))))'
                  stallTimeout:
                    default: 120s
                    description: Ranks that finish no step for this long are taken to hang, and are restarted. Loads get
                      more time.
                    maxLength: 20
                    type: string
                    x-kubernetes-validations:
                    - message: must be a duration above zero, such as 90s or 1m30s
                      rule: self.matches(r'^(([0-9]+[hms])*[1-9][0-9]*[hms]([0-9]+[hms])*)$')
                  tensorParallel:
                    default: 1
                    description: Ranks that share one copy of each model. A model that cannot be cut this many ways runs
                      whole on one.
                    maximum: 64
                    minimum: 1
                    type: integer
                type: object
                x-kubernetes-validations:
                - message: takes either replicas or autoscaling
                  rule: '!has(self.autoscaling) || self.replicas == 1'
            required:
            - models
            type: object
          status:
            description: What the operator last saw.
            properties:
              conditions:
                description: Whether requests are answered, and what is wrong.
                items:
                  properties:
                    lastTransitionTime:
                      description: When `status` last changed.
                      format: date-time
                      type: string
                    message:
                      description: The cause, for a person.
                      type: string
                    observedGeneration:
                      description: The generation of the spec that it was judged for.
                      type: integer
                    reason:
                      description: The cause, in one word.
                      type: string
                    status:
                      description: Whether the condition holds.
                      enum:
                      - 'True'
                      - 'False'
                      type: string
                    type:
                      description: '`Ready`, `Progressing` or `Degraded`.'
                      type: string
                  required:
                  - type
                  - status
                  - reason
                  - message
                  - observedGeneration
                  - lastTransitionTime
                  type: object
                type: array
                x-kubernetes-list-map-keys:
                - type
                x-kubernetes-list-type: map
              models:
                description: Each model.
                items:
                  properties:
                    commit:
                      description: That all pods use, for an `hf://` model.
                      type: string
                    message:
                      description: The role on which it failed and why, or what it waits for, such as a download.
                      type: string
                    name:
                      description: What requests call the model.
                      type: string
                    notes:
                      description: 'What works, but not as the spec asks: such as a `tensorParallel` that the model cannot
                        be cut for.'
                      items:
                        type: string
                      type: array
                    resident:
                      default: false
                      description: Whether each of its parts is in some pod's memory.
                      type: boolean
                    state:
                      description: '`Ready` when a gateway can answer for it, perhaps after loading it.'
                      enum:
                      - Pending
                      - Ready
                      - Failed
                      type: string
                  required:
                  - name
                  - state
                  type: object
                type: array
              observedGeneration:
                description: The generation of the spec that the operator last saw.
                type: integer
              readyModels:
                description: Ready models out of those listed.
                type: string
              readyPods:
                description: Ready pods out of those wanted, such as `5/5`.
                type: string
              residentModels:
                description: The names of the resident models.
                type: string
              roles:
                description: Each group of pods.
                items:
                  properties:
                    gpusPerPod:
                      description: The GPU limit of each pod.
                      type: integer
                    name:
                      description: A role, or `gateway`.
                      type: string
                    readyReplicas:
                      description: The pods that are ready.
                      type: integer
                    replicas:
                      description: The pods that are wanted.
                      type: integer
                    stages:
                      description: 'What these pods run: their own stage, and those of the roles that were left out.'
                      items:
                        type: string
                      type: array
                  required:
                  - name
                  - stages
                  - replicas
                  - readyReplicas
                  - gpusPerPod
                  type: object
                type: array
              url:
                description: The base URL for OpenAI clients inside the cluster.
                type: string
            type: object
        required:
        - spec
        type: object
        x-kubernetes-validations:
        - message: 'metadata.name: names a Service, so it takes at most 50 of a-z, 0-9 and -, and starts with a letter'
          rule: self.metadata.name.matches(r'^([a-z]([-a-z0-9]{0,48}[a-z0-9])?)$')
        - message: 'metadata.name: must not end in -visual-pods, -audio-pods, -prefill-pods, -decode-pods, which name
            the Services of another resource''s workers'
          rule: '!self.metadata.name.matches(''(-visual-pods|-audio-pods|-prefill-pods|-decode-pods)$'')'
    served: true
    storage: true
    subresources:
      status: {}
{{- end }}
