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
        description: A ModelDeployment serves multimodal models behind one OpenAI-compatible Service.
        properties:
          apiVersion:
            type: string
          kind:
            type: string
          metadata:
            type: object
          spec:
            description: The spec lists the models to serve, and describes the pods that serve them.
            properties:
              aliases:
                default: []
                description: Lists [aliases](teams.md#aliases-and-canaries), which split requests by weight among models
                  of this resource and of others. Changing the list restarts no pod.
                items:
                  description: An entry of `spec.aliases` is a name that stands for one or more models.
                  properties:
                    name:
                      description: Requests give this name as their model. If a model of this resource has it too, they
                        get the alias.
                      maxLength: 256
                      minLength: 1
                      type: string
                    to:
                      description: Lists the targets.
                      items:
                        description: An entry of an alias's `to` names a model that answers a share of its requests.
                        properties:
                          deployment:
                            description: Names the ModelDeployment in this namespace that has the model. By default it
                              is this one.
                            maxLength: 63
                            type: string
                            x-kubernetes-validations:
                            - message: must be the name of a ModelDeployment
                              rule: self.matches(r'^([a-z0-9]([-a-z0-9]*[a-z0-9])?)$')
                          keySecret:
                            description: 'Names a Secret that holds an API key of that ModelDeployment: in its only entry,
                              or else in the entry that is named as this resource. The key is followed as it changes.'
                            maxLength: 253
                            type: string
                            x-kubernetes-validations:
                            - message: must be the name of an object in the same namespace
                              rule: self.matches(r'^([a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*)$')
                          model:
                            description: Names a model or an adapter. It cannot name an alias, so that aliases never form
                              a loop.
                            maxLength: 256
                            minLength: 1
                            type: string
                          weight:
                            default: 1
                            description: The target's share of the conversations is its weight over the sum of the weights.
                              With 0 it gets none.
                            maximum: 1000000
                            minimum: 0
                            type: integer
                        required:
                        - model
                        type: object
                        x-kubernetes-validations:
                        - message: keySecret is for a target in another ModelDeployment; name that with `deployment`
                          rule: '!has(self.keySecret) || has(self.deployment)'
                      maxItems: 16
                      minItems: 1
                      type: array
                      x-kubernetes-validations:
                      - message: every weight is 0, so nothing would answer
                        rule: self.exists(a, a.weight > 0)
                  required:
                  - name
                  - to
                  type: object
                maxItems: 256
                type: array
                x-kubernetes-validations:
                - message: two aliases have the same name
                  rule: self.all(a, self.exists_one(b, a.name == b.name))
              audio:
                description: Runs the audio encoders, which encode recordings, in pods of their own. If this role is left
                  out, they run in the prefill pods, or in the decode pods if prefill is left out too.
                properties:
                  autoscaling:
                    description: Scales the role with its load, in place of a fixed `replicas`.
                    properties:
                      external:
                        default: false
                        description: Leaves the Deployment's replica count to a HorizontalPodAutoscaler (HPA) or to KEDA.
                        type: boolean
                      maxReplicas:
                        description: There are never more pods than this.
                        maximum: 1000
                        minimum: 1
                        type: integer
                      minReplicas:
                        default: 1
                        description: 'The role never has fewer pods than this. 0 allows scale to zero: the gateway then
                          holds a request while a pod is started for it.'
                        maximum: 1000
                        minimum: 0
                        type: integer
                      scaleDownDelay:
                        default: 5m
                        description: A pod is stopped only after fewer pods have been enough for this long.
                        maxLength: 20
                        type: string
                        x-kubernetes-validations:
                        - message: must be a duration above zero, such as 90s or 1m30s
                          rule: self.matches(r'^(([0-9]+[hms])*[1-9][0-9]*[hms]([0-9]+[hms])*)$')
                      targetQueue:
                        default: 4
                        description: The role is scaled so that each pod has about this many requests, or media files,
                          running or waiting. Decode also scales to keep its KV cache under 80% full.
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
                    description: Sets the degree of data parallelism, which is how many copies of each model run in one
                      pod. On CUDA a pod gets `dataParallel` times `tensorParallel` GPUs, divided by `nodes`.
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
                    description: Overrides each model's `dtype` for the encoder that runs in this role.
                    enum:
                    - auto
                    - float32
                    - float16
                    - bfloat16
                    type: string
                  embeddingCacheSize:
                    description: Sets the bytes of each pod's embedding cache, which saves encoding an image or a recording
                      that is sent again. The default is 256Mi or 5% of the pod's memory, whichever is less.
                    minimum: 0
                    pattern: ^[0-9]+(\.[0-9]+)?([kMGTP]|[KMGTP]i)?$
                    x-kubernetes-int-or-string: true
                  maxBatchSize:
                    description: Limits the batch of each model in each data-parallel replica. For prefill and decode,
                      it is the requests that run at once, embeddings and scores too, and the default is 64 on the CPU
                      and 256 on CUDA. For visual and audio, it is the tiles, images or audio windows in one encoder pass,
                      and the default is 8, or fewer if they would take over 15% of the memory. It also holds for the
                      stage of a role that is left out and runs here, if that stage counts the same thing.
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                  maxWaiting:
                    default: 512
                    description: At most this many requests, or media files, queue for one model in one pod, at each stage
                      that the role runs. Any more are refused with a 429.
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                  nodes:
                    default: 1
                    description: Spreads the ranks evenly over a [group](nodes.md) of this many pods, for a model that
                      no one node can hold. The pods are then those of a StatefulSet, and `replicas` and `autoscaling`
                      count groups.
                    maximum: 64
                    minimum: 1
                    type: integer
                  podTemplate:
                    description: Patches these pods with a strategic merge, as `kubectl patch` would. It is applied after
                      `spec.podTemplate`.
                    properties:
                      metadata:
                        description: Adds labels and annotations to the pods.
                        properties:
                          annotations:
                            additionalProperties:
                              type: string
                            description: These annotations are added to the pods.
                            type: object
                          labels:
                            additionalProperties:
                              type: string
                            description: These labels are added to the pods.
                            type: object
                        type: object
                      spec:
                        description: Takes any part of a Kubernetes pod spec, such as `nodeSelector` or `tolerations`.
                          Quartet's container is named `main`.
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                    type: object
                  quantization:
                    default: none
                    description: '`int8` quantizes the weights of each model''s encoder in this role, as they are loaded.'
                    enum:
                    - none
                    - int8
                    type: string
                  replicas:
                    default: 1
                    description: Sets the number of pods, or with `nodes` the number of groups of pods.
                    maximum: 1000
                    minimum: 1
                    type: integer
                  resources:
                    description: Sets the CPU and memory requests and limits of each pod.
                    properties:
                      limits:
                        additionalProperties:
                          anyOf:
                          - enum:
                            - write a fraction in quotes or with a unit, as '0.5' or 500m
                          - multipleOf: 1
                          minimum: 0
                          pattern: ^[0-9]+(\.[0-9]+)?(m|[kMGTP]|[KMGTP]i)?$
                          x-kubernetes-int-or-string: true
                        description: Each pod may use at most this much. A worker sizes its threads by `cpu` and its caches
                          by `memory`.
                        maxProperties: 8
                        type: object
                        x-kubernetes-validations:
                        - message: takes cpu, memory and ephemeral-storage; GPUs follow from dataParallel and tensorParallel,
                            and other resources go in podTemplate
                          rule: self.all(name, name in ['cpu', 'memory', 'ephemeral-storage'])
                      requests:
                        additionalProperties:
                          anyOf:
                          - enum:
                            - write a fraction in quotes or with a unit, as '0.5' or 500m
                          - multipleOf: 1
                          minimum: 0
                          pattern: ^[0-9]+(\.[0-9]+)?(m|[kMGTP]|[KMGTP]i)?$
                          x-kubernetes-int-or-string: true
                        description: The scheduler reserves this `cpu`, `memory` and `ephemeral-storage` for each pod.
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
                        !(name in self.requests && name in self.limits) || !isQuantity(string(self.requests[name])) ||
                        !isQuantity(string(self.limits[name])) || !quantity(string(self.requests[name])).isGreaterThan(quantity(string(self.limits[name]))))'
                  stallTimeout:
                    default: 120s
                    description: Ranks that finish no step for this long are considered hung, and are restarted. Loading
                      a model is given more time.
                    maxLength: 20
                    type: string
                    x-kubernetes-validations:
                    - message: must be a duration above zero, such as 90s or 1m30s
                      rule: self.matches(r'^(([0-9]+[hms])*[1-9][0-9]*[hms]([0-9]+[hms])*)$')
                  tensorParallel:
                    default: 1
                    description: Sets the degree of tensor parallelism, which is how many ranks (one GPU each, on CUDA)
                      share one copy of each model. A model that cannot be sharded this many ways runs whole on one rank.
                    maximum: 64
                    minimum: 1
                    type: integer
                type: object
                x-kubernetes-validations:
                - message: takes either replicas or autoscaling
                  rule: '!has(self.autoscaling) || self.replicas == 1'
                - message: each pod gets an equal share of the ranks, so nodes must divide dataParallel times tensorParallel
                  rule: self.nodes < 1 || self.dataParallel * self.tensorParallel % self.nodes == 0
                - message: an external autoscaler would add single pods, so it cannot go with nodes
                  rule: self.nodes == 1 || !has(self.autoscaling) || !self.autoscaling.external
              decode:
                description: Configures the pods that generate tokens. If this role is left out, the last listed of visual,
                  audio and prefill generates them. If no role is listed, one decode pod runs everything.
                properties:
                  admission:
                    default: forecast
                    description: Chooses how requests are admitted to the batch. `forecast` predicts their lengths from
                      recent answers, and preempts some requests if the prediction was too low. `worstCase` reserves KV
                      cache for each request's whole segment.
                    enum:
                    - forecast
                    - worstCase
                    type: string
                  autoscaling:
                    description: Scales the role with its load, in place of a fixed `replicas`.
                    properties:
                      external:
                        default: false
                        description: Leaves the Deployment's replica count to a HorizontalPodAutoscaler (HPA) or to KEDA.
                        type: boolean
                      maxReplicas:
                        description: There are never more pods than this.
                        maximum: 1000
                        minimum: 1
                        type: integer
                      minReplicas:
                        default: 1
                        description: 'The role never has fewer pods than this. 0 allows scale to zero: the gateway then
                          holds a request while a pod is started for it.'
                        maximum: 1000
                        minimum: 0
                        type: integer
                      scaleDownDelay:
                        default: 5m
                        description: A pod is stopped only after fewer pods have been enough for this long.
                        maxLength: 20
                        type: string
                        x-kubernetes-validations:
                        - message: must be a duration above zero, such as 90s or 1m30s
                          rule: self.matches(r'^(([0-9]+[hms])*[1-9][0-9]*[hms]([0-9]+[hms])*)$')
                      targetQueue:
                        default: 4
                        description: The role is scaled so that each pod has about this many requests, or media files,
                          running or waiting. Decode also scales to keep its KV cache under 80% full.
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
                    description: Sets the degree of data parallelism, which is how many copies of each model run in one
                      pod. On CUDA a pod gets `dataParallel` times `tensorParallel` GPUs, divided by `nodes`.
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
                    description: Limits the batch of each model in each data-parallel replica. For prefill and decode,
                      it is the requests that run at once, embeddings and scores too, and the default is 64 on the CPU
                      and 256 on CUDA. For visual and audio, it is the tiles, images or audio windows in one encoder pass,
                      and the default is 8, or fewer if they would take over 15% of the memory. It also holds for the
                      stage of a role that is left out and runs here, if that stage counts the same thing.
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                  maxWaiting:
                    default: 512
                    description: At most this many requests, or media files, queue for one model in one pod, at each stage
                      that the role runs. Any more are refused with a 429.
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                  nodes:
                    default: 1
                    description: Spreads the ranks evenly over a [group](nodes.md) of this many pods, for a model that
                      no one node can hold. The pods are then those of a StatefulSet, and `replicas` and `autoscaling`
                      count groups.
                    maximum: 64
                    minimum: 1
                    type: integer
                  podTemplate:
                    description: Patches these pods with a strategic merge, as `kubectl patch` would. It is applied after
                      `spec.podTemplate`.
                    properties:
                      metadata:
                        description: Adds labels and annotations to the pods.
                        properties:
                          annotations:
                            additionalProperties:
                              type: string
                            description: These annotations are added to the pods.
                            type: object
                          labels:
                            additionalProperties:
                              type: string
                            description: These labels are added to the pods.
                            type: object
                        type: object
                      spec:
                        description: Takes any part of a Kubernetes pod spec, such as `nodeSelector` or `tolerations`.
                          Quartet's container is named `main`.
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                    type: object
                  replicas:
                    default: 1
                    description: Sets the number of pods, or with `nodes` the number of groups of pods.
                    maximum: 1000
                    minimum: 1
                    type: integer
                  resources:
                    description: Sets the CPU and memory requests and limits of each pod.
                    properties:
                      limits:
                        additionalProperties:
                          anyOf:
                          - enum:
                            - write a fraction in quotes or with a unit, as '0.5' or 500m
                          - multipleOf: 1
                          minimum: 0
                          pattern: ^[0-9]+(\.[0-9]+)?(m|[kMGTP]|[KMGTP]i)?$
                          x-kubernetes-int-or-string: true
                        description: Each pod may use at most this much. A worker sizes its threads by `cpu` and its caches
                          by `memory`.
                        maxProperties: 8
                        type: object
                        x-kubernetes-validations:
                        - message: takes cpu, memory and ephemeral-storage; GPUs follow from dataParallel and tensorParallel,
                            and other resources go in podTemplate
                          rule: self.all(name, name in ['cpu', 'memory', 'ephemeral-storage'])
                      requests:
                        additionalProperties:
                          anyOf:
                          - enum:
                            - write a fraction in quotes or with a unit, as '0.5' or 500m
                          - multipleOf: 1
                          minimum: 0
                          pattern: ^[0-9]+(\.[0-9]+)?(m|[kMGTP]|[KMGTP]i)?$
                          x-kubernetes-int-or-string: true
                        description: The scheduler reserves this `cpu`, `memory` and `ephemeral-storage` for each pod.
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
                        !(name in self.requests && name in self.limits) || !isQuantity(string(self.requests[name])) ||
                        !isQuantity(string(self.limits[name])) || !quantity(string(self.requests[name])).isGreaterThan(quantity(string(self.limits[name]))))'
                  segmentTokens:
                    default: 2048
                    description: A generation is given KV cache for at most this many new tokens at a time, and a longer
                      answer is generated in several such segments. Clients still see one stream.
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                  stallTimeout:
                    default: 120s
                    description: Ranks that finish no step for this long are considered hung, and are restarted. Loading
                      a model is given more time.
                    maxLength: 20
                    type: string
                    x-kubernetes-validations:
                    - message: must be a duration above zero, such as 90s or 1m30s
                      rule: self.matches(r'^(([0-9]+[hms])*[1-9][0-9]*[hms]([0-9]+[hms])*)$')
                  tensorParallel:
                    default: 1
                    description: Sets the degree of tensor parallelism, which is how many ranks (one GPU each, on CUDA)
                      share one copy of each model. A model that cannot be sharded this many ways runs whole on one rank.
                    maximum: 64
                    minimum: 1
                    type: integer
                type: object
                x-kubernetes-validations:
                - message: takes either replicas or autoscaling
                  rule: '!has(self.autoscaling) || self.replicas == 1'
                - message: each pod gets an equal share of the ranks, so nodes must divide dataParallel times tensorParallel
                  rule: self.nodes < 1 || self.dataParallel * self.tensorParallel % self.nodes == 0
                - message: an external autoscaler would add single pods, so it cannot go with nodes
                  rule: self.nodes == 1 || !has(self.autoscaling) || !self.autoscaling.external
              device:
                default: cuda
                description: Chooses whether the workers compute on GPUs or on the CPU, and with that their container
                  image.
                enum:
                - cpu
                - cuda
                type: string
              gateway:
                description: Configures the pods that serve the OpenAI-compatible API and route requests to the workers.
                properties:
                  allowedMediaHosts:
                    default: []
                    description: Lists the host names, `*.domains`, IP addresses and CIDR blocks that media may be fetched
                      from although they are not public.
                    items:
                      maxLength: 253
                      type: string
                      x-kubernetes-validations:
                      - message: must be a host's name in lower case, *.domain, an address or a CIDR block, with no scheme
                          or port
                        rule: self.matches(r'^((\*\.)?([a-z0-9]([-a-z0-9]*[a-z0-9])?\.)*[a-z]([-a-z0-9]*[a-z0-9])?|((25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])\.){3}(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])(/(3[0-2]|[12]?[0-9]))?|((([0-9a-fA-F]{1,4}:){6}|::([0-9a-fA-F]{1,4}:){5}|(([0-9a-fA-F]{1,4}:){0,0}[0-9a-fA-F]{1,4})?::([0-9a-fA-F]{1,4}:){4}|(([0-9a-fA-F]{1,4}:){0,1}[0-9a-fA-F]{1,4})?::([0-9a-fA-F]{1,4}:){3}|(([0-9a-fA-F]{1,4}:){0,2}[0-9a-fA-F]{1,4})?::([0-9a-fA-F]{1,4}:){2}|(([0-9a-fA-F]{1,4}:){0,3}[0-9a-fA-F]{1,4})?::([0-9a-fA-F]{1,4}:){1}|(([0-9a-fA-F]{1,4}:){0,4}[0-9a-fA-F]{1,4})?::([0-9a-fA-F]{1,4}:){0})([0-9a-fA-F]{1,4}:[0-9a-fA-F]{1,4}|((25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])\.){3}(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9]))|(([0-9a-fA-F]{1,4}:){0,5}[0-9a-fA-F]{1,4})?::[0-9a-fA-F]{1,4}|(([0-9a-fA-F]{1,4}:){0,6}[0-9a-fA-F]{1,4})?::)(/(12[0-8]|1[01][0-9]|[1-9]?[0-9]))?)$')
                    maxItems: 64
                    type: array
                  allowedOrigins:
                    default: []
                    description: Lists the origins whose web pages may call the gateway (CORS), such as `https://app.example`,
                      or `*` for all.
                    items:
                      maxLength: 300
                      type: string
                      x-kubernetes-validations:
                      - message: must be * or scheme://host[:port] in lower case, with no path and no slash at its end
                        rule: self.matches(r'^(\*|[a-z][-a-z0-9+.]*://([-a-z0-9._]+|\[[0-9a-f:]+\])(:[0-9]+)?)$')
                    maxItems: 64
                    type: array
                  apiKeySecret:
                    description: 'Names a Secret of API keys for authentication: each line of each of its values is one
                      key. By default the gateway asks for no key.'
                    maxLength: 253
                    type: string
                    x-kubernetes-validations:
                    - message: must be the name of an object in the same namespace
                      rule: self.matches(r'^([a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*)$')
                  autoscaling:
                    description: Scales the gateway with its load, in place of a fixed `replicas`.
                    properties:
                      external:
                        default: false
                        description: Leaves the Deployment's replica count to a HorizontalPodAutoscaler (HPA) or to KEDA.
                        type: boolean
                      maxReplicas:
                        description: There are never more pods than this.
                        maximum: 1000
                        minimum: 1
                        type: integer
                      minReplicas:
                        default: 1
                        description: There are never fewer pods than this.
                        maximum: 1000
                        minimum: 1
                        type: integer
                      scaleDownDelay:
                        default: 5m
                        description: A pod is stopped only after fewer pods have been enough for this long.
                        maxLength: 20
                        type: string
                        x-kubernetes-validations:
                        - message: must be a duration above zero, such as 90s or 1m30s
                          rule: self.matches(r'^(([0-9]+[hms])*[1-9][0-9]*[hms]([0-9]+[hms])*)$')
                      targetRequests:
                        default: 128
                        description: The gateway is scaled so that each pod has about this many requests open.
                        maximum: 2147483647
                        minimum: 1
                        type: integer
                    type: object
                    x-kubernetes-validations:
                    - message: 'needs either a maxReplicas that is at least minReplicas, or external: true and nothing
                        else'
                      rule: 'self.external ? !has(self.maxReplicas) && self.minReplicas == 1 && self.targetRequests ==
                        128 && self.scaleDownDelay == ''5m'' : has(self.maxReplicas) && self.minReplicas <= self.maxReplicas'
                  callers:
                    default: []
                    description: Gives limits, models and a priority to callers, each of whom is an entry of `apiKeySecret`.
                      An entry that is not listed has no limits. Gateways follow a change without restarting.
                    items:
                      description: What the keys of one entry of `apiKeySecret` may do.
                      properties:
                        models:
                          description: Lists the models that the caller may use. By default it may use all, and with an
                            empty list none.
                          items:
                            maxLength: 256
                            minLength: 1
                            type: string
                          maxItems: 64
                          type: array
                        name:
                          description: Names the caller's entry in `apiKeySecret`.
                          maxLength: 253
                          type: string
                          x-kubernetes-validations:
                          - message: names an entry of a Secret, so it takes letters, digits, -, _ and .
                            rule: self.matches(r'^([-._a-zA-Z0-9]+)$')
                        priority:
                          default: 0
                          description: The requests of a caller with a higher priority go first, and can preempt those
                            of one with a lower.
                          maximum: 2147483647
                          minimum: -2147483648
                          type: integer
                        requestsPerMinute:
                          description: Limits the caller's requests to models in a minute, at each gateway pod. By default
                            there is no limit.
                          maximum: 2147483647
                          minimum: 1
                          type: integer
                        tokensPerMinute:
                          description: Limits its prompt and completion tokens in a minute, at each gateway pod. By default
                            there is no limit.
                          maximum: 2147483647
                          minimum: 1
                          type: integer
                      required:
                      - name
                      type: object
                    maxItems: 256
                    type: array
                    x-kubernetes-validations:
                    - message: two callers have the same name
                      rule: self.all(a, self.exists_one(b, a.name == b.name))
                  fetchMedia:
                    default: true
                    description: Lets the gateway fetch the files that requests name by an http or https URL.
                    type: boolean
                  holdTimeout:
                    default: 5m
                    description: 'A request waits at most this long for a cold start: for a role that has no pod, or for
                      a model''s first load.'
                    maxLength: 20
                    type: string
                    x-kubernetes-validations:
                    - message: must be a duration above zero, such as 90s or 1m30s
                      rule: self.matches(r'^(([0-9]+[hms])*[1-9][0-9]*[hms]([0-9]+[hms])*)$')
                  isolateCaches:
                    default: false
                    description: Keeps each caller's cached prefixes and embeddings from all other callers.
                    type: boolean
                  limits:
                    description: Limits what one request may ask for.
                    properties:
                      audioSeconds:
                        default: 1800
                        description: Limits the decoded length, in seconds, of a recording in a chat request.
                        maximum: 2147483647
                        minimum: 1
                        type: integer
                      bodySize:
                        default: 64Mi
                        description: Limits the size of a request's body, together with the files that it names by URL.
                        minimum: 1
                        pattern: ^([1-9][0-9]*(\.[0-9]+)?|0\.0*[1-9][0-9]*)([kMGTP]|[KMGTP]i)?$
                        x-kubernetes-int-or-string: true
                      choices:
                        default: 128
                        description: Limits the number of answers to one request, which is `n` times the number of prompts.
                        maximum: 4096
                        minimum: 1
                        type: integer
                      fetchRedirects:
                        default: 3
                        description: Limits the number of redirects that one fetch follows.
                        maximum: 20
                        minimum: 0
                        type: integer
                      fetchTimeout:
                        default: 10s
                        description: Limits the time to fetch one file by URL, redirects included.
                        maxLength: 20
                        type: string
                        x-kubernetes-validations:
                        - message: must be a duration above zero, such as 90s or 1m30s
                          rule: self.matches(r'^(([0-9]+[hms])*[1-9][0-9]*[hms]([0-9]+[hms])*)$')
                      imagePixels:
                        default: 128000000
                        description: Limits the pixels of one image, or of one frame of a video, as its file's header
                          gives them.
                        maximum: 2147483647
                        minimum: 1
                        type: integer
                      jsonDepth:
                        default: 64
                        description: Limits the levels of nesting in a JSON body.
                        maximum: 200
                        minimum: 8
                        type: integer
                      mediaItems:
                        default: 32
                        description: Limits the number of images, recordings and videos in a chat request.
                        maximum: 4096
                        minimum: 0
                        type: integer
                      schemaSize:
                        default: 256Ki
                        description: Limits the size of a request's `tools` and `response_format` together, measured as
                          compact JSON.
                        minimum: 1
                        pattern: ^([1-9][0-9]*(\.[0-9]+)?|0\.0*[1-9][0-9]*)([kMGTP]|[KMGTP]i)?$
                        x-kubernetes-int-or-string: true
                      sessionDuration:
                        default: 60m
                        description: Limits the length of a [Realtime](realtime.md) session.
                        maxLength: 20
                        type: string
                        x-kubernetes-validations:
                        - message: must be a duration above zero, such as 90s or 1m30s
                          rule: self.matches(r'^(([0-9]+[hms])*[1-9][0-9]*[hms]([0-9]+[hms])*)$')
                      sessionIdleTimeout:
                        default: 15m
                        description: A Realtime session is closed when it has had no speech, no answer and no event but
                          silence for this long.
                        maxLength: 20
                        type: string
                        x-kubernetes-validations:
                        - message: must be a duration above zero, such as 90s or 1m30s
                          rule: self.matches(r'^(([0-9]+[hms])*[1-9][0-9]*[hms]([0-9]+[hms])*)$')
                      speechCharacters:
                        default: 16384
                        description: Limits the characters in the input of a text-to-speech request.
                        maximum: 2147483647
                        minimum: 1
                        type: integer
                      transcriptionSeconds:
                        default: 14400
                        description: Limits the length, in seconds, of a recording to transcribe or translate. Memory
                          use does not grow with that length.
                        maximum: 2147483647
                        minimum: 1
                        type: integer
                      videoFrames:
                        default: 256
                        description: Limits the frames that are sampled from one video. A longer video is sampled more
                          thinly.
                        maximum: 4096
                        minimum: 4
                        type: integer
                      videoMegapixels:
                        default: 50000
                        description: Limits the frames that must be decoded to reach a video's sampled ones, times their
                          millions of pixels.
                        maximum: 2147483647
                        minimum: 1
                        type: integer
                    type: object
                  podTemplate:
                    description: Patches these pods with a strategic merge, as `kubectl patch` would. It is applied after
                      `spec.podTemplate`.
                    properties:
                      metadata:
                        description: Adds labels and annotations to the pods.
                        properties:
                          annotations:
                            additionalProperties:
                              type: string
                            description: These annotations are added to the pods.
                            type: object
                          labels:
                            additionalProperties:
                              type: string
                            description: These labels are added to the pods.
                            type: object
                        type: object
                      spec:
                        description: Takes any part of a Kubernetes pod spec, such as `nodeSelector` or `tolerations`.
                          Quartet's container is named `main`.
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                    type: object
                  replicas:
                    default: 1
                    description: Sets the number of pods, or with `nodes` the number of groups of pods.
                    maximum: 1000
                    minimum: 1
                    type: integer
                  resources:
                    description: Sets the CPU and memory requests and limits of each pod.
                    properties:
                      limits:
                        additionalProperties:
                          anyOf:
                          - enum:
                            - write a fraction in quotes or with a unit, as '0.5' or 500m
                          - multipleOf: 1
                          minimum: 0
                          pattern: ^[0-9]+(\.[0-9]+)?(m|[kMGTP]|[KMGTP]i)?$
                          x-kubernetes-int-or-string: true
                        description: Each pod may use at most this much. A worker sizes its threads by `cpu` and its caches
                          by `memory`.
                        maxProperties: 8
                        type: object
                        x-kubernetes-validations:
                        - message: takes cpu, memory and ephemeral-storage; GPUs follow from dataParallel and tensorParallel,
                            and other resources go in podTemplate
                          rule: self.all(name, name in ['cpu', 'memory', 'ephemeral-storage'])
                      requests:
                        additionalProperties:
                          anyOf:
                          - enum:
                            - write a fraction in quotes or with a unit, as '0.5' or 500m
                          - multipleOf: 1
                          minimum: 0
                          pattern: ^[0-9]+(\.[0-9]+)?(m|[kMGTP]|[KMGTP]i)?$
                          x-kubernetes-int-or-string: true
                        description: The scheduler reserves this `cpu`, `memory` and `ephemeral-storage` for each pod.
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
                        !(name in self.requests && name in self.limits) || !isQuantity(string(self.requests[name])) ||
                        !isQuantity(string(self.limits[name])) || !quantity(string(self.requests[name])).isGreaterThan(quantity(string(self.limits[name]))))'
                  service:
                    description: Configures the Service that clients call. The Service has the resource's name, and listens
                      on port 80.
                    properties:
                      annotations:
                        additionalProperties:
                          type: string
                        description: These annotations are added to the Service.
                        type: object
                      type:
                        default: ClusterIP
                        description: Sets the Service's type.
                        enum:
                        - ClusterIP
                        - NodePort
                        - LoadBalancer
                        type: string
                    type: object
                type: object
                x-kubernetes-validations:
                - message: takes either replicas or autoscaling
                  rule: '!has(self.autoscaling) || self.replicas == 1'
              gpuResourceName:
                default: nvidia.com/gpu
                description: Worker pods ask for their GPUs as this extended resource.
                maxLength: 253
                type: string
                x-kubernetes-validations:
                - message: must be an extended resource, such as nvidia.com/gpu
                  rule: self.matches(r'^([a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*/[A-Za-z0-9][-A-Za-z0-9_.]*)$')
              hub:
                description: Configures how workers download `hf://` models from the Hugging Face hub.
                properties:
                  cacheClaim:
                    description: Names a PersistentVolumeClaim that holds the cache of downloaded models, which all workers
                      share. By default each pod has its own cache in an emptyDir.
                    maxLength: 253
                    type: string
                    x-kubernetes-validations:
                    - message: must be the name of an object in the same namespace
                      rule: self.matches(r'^([a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*)$')
                  endpoint:
                    description: Workers download from the mirror of the hub at this URL.
                    maxLength: 512
                    type: string
                    x-kubernetes-validations:
                    - message: must be an http or https URL
                      rule: self.matches(r'^(https?://[^ /]+(/[^ ]*)?)$')
                  offline:
                    default: false
                    description: Makes workers use only what is already in the cache, as on an air-gapped cluster. The
                      cache is then mounted read-only.
                    type: boolean
                  tokenSecret:
                    description: Names a Secret whose key `token` holds a Hugging Face token, for gated and private models.
                    maxLength: 253
                    type: string
                    x-kubernetes-validations:
                    - message: must be the name of an object in the same namespace
                      rule: self.matches(r'^([a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*)$')
                type: object
              kvTransport:
                default: tcp
                description: Chooses how the KV cache goes from the prefill pods to the decode pods. `tcp` needs nothing.
                  `nixl` moves it from GPU to GPU where the network has RDMA, and needs an image that is built with NIXL.
                enum:
                - tcp
                - nixl
                type: string
              memory:
                description: Decides when models are evicted from memory and reloaded. Pods follow a change without restarting.
                properties:
                  gpuBudget:
                    description: Limits the GPU memory that a pod uses on each of its GPUs. The default is the whole device.
                    minimum: 1
                    pattern: ^([1-9][0-9]*(\.[0-9]+)?|0\.0*[1-9][0-9]*)([kMGTP]|[KMGTP]i)?$
                    x-kubernetes-int-or-string: true
                  highWatermark:
                    default: 0.9
                    description: When a pod uses more than this share of its memory budget, the operator first has idle
                      models release the memory that they can spare, and then evicts models. The share is at most 0.95.
                    type: number
                    x-kubernetes-validations:
                    - message: must be a share above 0 and at most 0.95
                      rule: self > 0.0 && self <= 0.95
                  idleUnloadAfter:
                    description: A model that has had no request for this long is evicted, even if there is room. By default
                      idle models stay.
                    maxLength: 20
                    type: string
                    x-kubernetes-validations:
                    - message: must be a duration above zero, such as 90s or 1m30s
                      rule: self.matches(r'^(([0-9]+[hms])*[1-9][0-9]*[hms]([0-9]+[hms])*)$')
                  lowWatermark:
                    default: 0.75
                    description: The operator evicts models until a pod uses no more than this share of its memory budget,
                      and reloads evicted models while they fit under it.
                    type: number
                    x-kubernetes-validations:
                    - message: must be a share above 0 and at most 0.95
                      rule: self > 0.0 && self <= 0.95
                  minResidency:
                    default: 30s
                    description: A model that has been loaded stays for at least this long, unless it is idle and a request
                      needs its room. The operator reloads an evicted model only after there has been room for it for
                      as long.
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
                description: Lists the models to serve. Every worker loads its own part of the models that fit in its
                  memory, and loads the others on demand. Pods follow a change to this list without restarting, unless
                  a listed model's `uri` changes or another PersistentVolumeClaim has to be mounted.
                items:
                  description: An entry of `spec.models` names one checkpoint and says how to serve it.
                  properties:
                    activations:
                      default: auto
                      description: Says how far activations may be rounded, for speed. `int8` rounds those that meet a
                        language model's quantized weights to 8 bits; on CUDA, only for FP8 weights. `bfloat16` also rounds
                        those that meet bfloat16 weights, in the encoders too, if the CPU has such products. `wide` does
                        neither. `auto` is `int8`, unless `dtype` or `kvCache.dtype` is `float32`.
                      enum:
                      - auto
                      - wide
                      - int8
                      - bfloat16
                      type: string
                    adapters:
                      default: []
                      description: Lists [LoRA adapters](adapters.md) of this model. Changing the list restarts no pod
                        and reloads no model.
                      items:
                        description: An entry of a model's `adapters` names one LoRA adapter.
                        properties:
                          name:
                            description: Requests give this name as their model. No other model or adapter of the resource
                              may have it.
                            maxLength: 256
                            minLength: 1
                            type: string
                          uri:
                            description: Says where the folder is that peft has saved, in any of the forms of a model's
                              `uri`.
                            maxLength: 512
                            pattern: ^(hf://[A-Za-z0-9_][-A-Za-z0-9_.]*(/[A-Za-z0-9_][-A-Za-z0-9_.]*)*/?(@[-A-Za-z0-9_./]+)?|pvc://[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*(/.*)?|file:///.*|s3://[A-Za-z0-9][-A-Za-z0-9_.]*(/[^/@]+)*/?(@[A-Za-z0-9_][-A-Za-z0-9_.]{0,63})?|oci://[-a-z0-9.]+(:[0-9]{1,5})?(/[a-z0-9][-a-z0-9_.]*)+((:[A-Za-z0-9_][-A-Za-z0-9_.]*(@sha256:[0-9a-f]{64})?|@sha256:[0-9a-f]{64})(/[A-Za-z0-9_][-A-Za-z0-9_.]*)*)?)$
                            type: string
                            x-kubernetes-validations:
                            - message: must be hf://repo, hf://repo/folder, either with @revision, s3://bucket/folder,
                                oci://registry/name:tag, pvc://claim/path or file:///path
                              rule: self.startsWith('hf://') || self.startsWith('s3://') || self.startsWith('oci://')
                                || self.startsWith('pvc://') || self.startsWith('file://')
                            - message: must not contain /../
                              rule: '!(self + ''/'').contains(''/../'')'
                            - message: file:// works only with `quartet serve`; on a cluster, use pvc://claim/path
                              rule: '!self.startsWith(''file://'')'
                        required:
                        - name
                        - uri
                        type: object
                      maxItems: 256
                      type: array
                    chatTemplate:
                      description: Replaces the checkpoint's chat template with this Jinja template.
                      maxLength: 65536
                      minLength: 1
                      type: string
                    defaults:
                      description: Sets what this model's requests get where they do not say.
                      properties:
                        allowSpecialTokens:
                          default: false
                          description: Lets the text of a completion's prompt spell special tokens. The messages of a
                            chat never can.
                          type: boolean
                        chatTemplateKwargs:
                          description: Gives the chat template these variables, such as `enable_thinking`.
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                        sampling:
                          default: api
                          description: With `checkpoint`, the defaults of `temperature`, `top_p`, `top_k`, `min_p` and
                            `repetition_penalty` are those of the checkpoint's generation_config.json. With `api` they
                            are OpenAI's.
                          enum:
                          - api
                          - checkpoint
                          type: string
                        truncate:
                          default: false
                          description: Cuts an input that is too long to embed, rerank or classify, instead of refusing
                            it.
                          type: boolean
                        vadFilter:
                          default: true
                          description: Keeps sound without speech from a model that transcribes. Turn it off for sung
                            lyrics.
                          type: boolean
                      type: object
                    dtype:
                      default: auto
                      description: Sets the data type of the weights. On CUDA, `auto` is the checkpoint's type. On the
                        CPU, `auto` is the narrowest type that holds the weights exactly, and sums are always accumulated
                        in float32.
                      enum:
                      - auto
                      - float32
                      - float16
                      - bfloat16
                      type: string
                    imageDetail:
                      default: high
                      description: Sets the `detail` of an image whose request does not give one. With `low`, each image
                        is encoded as one tile.
                      enum:
                      - low
                      - high
                      type: string
                    kvCache:
                      description: Configures the model's KV cache and prefix cache.
                      properties:
                        dtype:
                          default: auto
                          description: Sets the data type of cached keys and values. `auto` is float16 on the CPU, and
                            the model's dtype on CUDA. `fp8` holds twice as many tokens as those, and changes answers
                            a little.
                          enum:
                          - auto
                          - float32
                          - float16
                          - bfloat16
                          - fp8
                          type: string
                        hostSize:
                          default: 0
                          description: Sets the bytes of host memory, in each data-parallel replica, to which prefixes
                            are offloaded when the prefix cache drops them. 0 turns KV cache offloading off.
                          minimum: 0
                          pattern: ^[0-9]+(\.[0-9]+)?([kMGTP]|[KMGTP]i)?$
                          x-kubernetes-int-or-string: true
                        prefixSize:
                          description: Limits the prefix cache, which is the part of the KV cache that keeps the prefixes
                            of finished requests for reuse. 0 turns prefix caching off. On CUDA, or when `size` is set,
                            the default is the whole KV cache. Otherwise it is one full context or 8,192 tokens, whichever
                            is more.
                          minimum: 0
                          pattern: ^[0-9]+(\.[0-9]+)?([kMGTP]|[KMGTP]i)?$
                          x-kubernetes-int-or-string: true
                        size:
                          description: Sets the bytes of KV cache that this model gets in each data-parallel replica of
                            a prefill or decode pod. By default the cache is sized from the pod's memory.
                          minimum: 1
                          pattern: ^([1-9][0-9]*(\.[0-9]+)?|0\.0*[1-9][0-9]*)([kMGTP]|[KMGTP]i)?$
                          x-kubernetes-int-or-string: true
                      type: object
                    maxContext:
                      description: Limits the context length, which is the tokens of a prompt and its answer together.
                        The default is the model's own limit.
                      maximum: 2147483647
                      minimum: 1
                      type: integer
                    maxImagePixels:
                      description: Larger images are scaled down to this many pixels before the model's own preprocessing.
                        By default there is no limit.
                      maximum: 2147483647
                      minimum: 1
                      type: integer
                    maxLoadedAdapters:
                      default: 16
                      description: Limits the adapters of this model that each data-parallel replica has in memory, and
                        so in one batch.
                      maximum: 2147483647
                      minimum: 1
                      type: integer
                    name:
                      description: Requests ask for the model by this name. The default is the URI without its scheme
                        and revision, which for an `hf://` model is the repository id.
                      maxLength: 256
                      minLength: 1
                      type: string
                    pinned:
                      default: false
                      description: A pinned model always stays in memory, and is never evicted.
                      type: boolean
                    priority:
                      default: 0
                      description: A model with a higher priority is loaded sooner and evicted later.
                      maximum: 2147483647
                      minimum: -2147483648
                      type: integer
                    quantization:
                      default: none
                      description: '`int8` or `int4` quantizes the language model''s weights as they are loaded. A checkpoint
                        that is already quantized needs neither. The encoders are quantized separately, by `visual.quantization`
                        and `audio.quantization`.'
                      enum:
                      - none
                      - int8
                      - int4
                      type: string
                    speakWith:
                      description: Names a text-to-speech model of this list, which speaks this model's answers when a
                        request asks for audio.
                      maxLength: 256
                      minLength: 1
                      type: string
                    speculation:
                      default: none
                      description: '`promptLookup` turns on speculative decoding with n-gram prompt lookup. Draft tokens
                        are copied from earlier in the context, which speeds up answers that repeat their prompt.'
                      enum:
                      - none
                      - promptLookup
                      type: string
                    task:
                      description: Says what the model is for. By default the task is detected from the checkpoint's config.
                      enum:
                      - chat
                      - transcribe
                      - speak
                      - embed
                      - rerank
                      - classify
                      type: string
                    transcribeWith:
                      description: Names a speech-to-text model of this list, which transcribes `input_audio` so that
                        this model gets it as text.
                      maxLength: 256
                      minLength: 1
                      type: string
                    unquantizedLayers:
                      default: []
                      description: Lists the layers that are never quantized, such as `lm_head`, `layers.0` or `mlp.*_proj`.
                        An entry matches any consecutive dotted parts of a tensor's name, and `*` matches any text.
                      items:
                        maxLength: 256
                        minLength: 1
                        type: string
                      maxItems: 64
                      type: array
                    uri:
                      description: 'Says where the checkpoint is: `hf://repo[/folder][@revision]` on the Hugging Face
                        hub, `s3://bucket/folder` in an object store, `oci://registry/name:tag` in a registry, `pvc://claim/path`
                        in a PersistentVolumeClaim, or `file:///path` under `quartet serve`. For a model in GGUF, end
                        the path with its `.gguf` file. For a Piper voice, name its folder or its `.onnx` file.'
                      maxLength: 512
                      type: string
                      x-kubernetes-validations:
                      - message: must be hf://repo, hf://repo/folder, either with @revision, s3://bucket/folder, oci://registry/name:tag,
                          pvc://claim/path or file:///path
                        rule: self.matches(r'^(hf://[A-Za-z0-9_][-A-Za-z0-9_.]*(/[A-Za-z0-9_][-A-Za-z0-9_.]*)*/?(@[-A-Za-z0-9_./]+)?|pvc://[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*(/.*)?|file:///.*|s3://[A-Za-z0-9][-A-Za-z0-9_.]*(/[^/@]+)*/?(@[A-Za-z0-9_][-A-Za-z0-9_.]{0,63})?|oci://[-a-z0-9.]+(:[0-9]{1,5})?(/[a-z0-9][-a-z0-9_.]*)+((:[A-Za-z0-9_][-A-Za-z0-9_.]*(@sha256:[0-9a-f]{64})?|@sha256:[0-9a-f]{64})(/[A-Za-z0-9_][-A-Za-z0-9_.]*)*)?)$')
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
                  rule: 'self.exists(a, !a.uri.matches(''^(hf|s3|oci|pvc|file)://'')) || self.all(a, self.exists_one(b,
                    (has(a.name) ? a.name : a.uri.find(''//[^@]*'').substring(2)) == (has(b.name) ? b.name : b.uri.find(''//[^@]*'').substring(2))))'
                - message: transcribeWith must name another model of this list
                  rule: 'self.exists(a, !a.uri.matches(''^(hf|s3|oci|pvc|file)://'')) || self.all(a, !has(a.transcribeWith)
                    || a.transcribeWith != (has(a.name) ? a.name : a.uri.find(''//[^@]*'').substring(2)) && self.exists(b,
                    a.transcribeWith == (has(b.name) ? b.name : b.uri.find(''//[^@]*'').substring(2))))'
                - message: speakWith must name another model of this list
                  rule: 'self.exists(a, !a.uri.matches(''^(hf|s3|oci|pvc|file)://'')) || self.all(a, !has(a.speakWith)
                    || a.speakWith != (has(a.name) ? a.name : a.uri.find(''//[^@]*'').substring(2)) && self.exists(b,
                    a.speakWith == (has(b.name) ? b.name : b.uri.find(''//[^@]*'').substring(2))))'
              podTemplate:
                description: Patches every pod, the gateway's too, with a strategic merge, as `kubectl patch` would.
                properties:
                  metadata:
                    description: Adds labels and annotations to the pods.
                    properties:
                      annotations:
                        additionalProperties:
                          type: string
                        description: These annotations are added to the pods.
                        type: object
                      labels:
                        additionalProperties:
                          type: string
                        description: These labels are added to the pods.
                        type: object
                    type: object
                  spec:
                    description: Takes any part of a Kubernetes pod spec, such as `nodeSelector` or `tolerations`. Quartet's
                      container is named `main`.
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                type: object
              prefill:
                description: 'Turns on disaggregated prefill: these pods process prompts, and hand the KV cache to the
                  decode pods. If this role is left out, the decode pods process prompts themselves.'
                properties:
                  autoscaling:
                    description: Scales the role with its load, in place of a fixed `replicas`.
                    properties:
                      external:
                        default: false
                        description: Leaves the Deployment's replica count to a HorizontalPodAutoscaler (HPA) or to KEDA.
                        type: boolean
                      maxReplicas:
                        description: There are never more pods than this.
                        maximum: 1000
                        minimum: 1
                        type: integer
                      minReplicas:
                        default: 1
                        description: 'The role never has fewer pods than this. 0 allows scale to zero: the gateway then
                          holds a request while a pod is started for it.'
                        maximum: 1000
                        minimum: 0
                        type: integer
                      scaleDownDelay:
                        default: 5m
                        description: A pod is stopped only after fewer pods have been enough for this long.
                        maxLength: 20
                        type: string
                        x-kubernetes-validations:
                        - message: must be a duration above zero, such as 90s or 1m30s
                          rule: self.matches(r'^(([0-9]+[hms])*[1-9][0-9]*[hms]([0-9]+[hms])*)$')
                      targetQueue:
                        default: 4
                        description: The role is scaled so that each pod has about this many requests, or media files,
                          running or waiting. Decode also scales to keep its KV cache under 80% full.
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
                    description: Sets the degree of data parallelism, which is how many copies of each model run in one
                      pod. On CUDA a pod gets `dataParallel` times `tensorParallel` GPUs, divided by `nodes`.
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
                    description: Limits the batch of each model in each data-parallel replica. For prefill and decode,
                      it is the requests that run at once, embeddings and scores too, and the default is 64 on the CPU
                      and 256 on CUDA. For visual and audio, it is the tiles, images or audio windows in one encoder pass,
                      and the default is 8, or fewer if they would take over 15% of the memory. It also holds for the
                      stage of a role that is left out and runs here, if that stage counts the same thing.
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                  maxWaiting:
                    default: 512
                    description: At most this many requests, or media files, queue for one model in one pod, at each stage
                      that the role runs. Any more are refused with a 429.
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                  nodes:
                    default: 1
                    description: Spreads the ranks evenly over a [group](nodes.md) of this many pods, for a model that
                      no one node can hold. The pods are then those of a StatefulSet, and `replicas` and `autoscaling`
                      count groups.
                    maximum: 64
                    minimum: 1
                    type: integer
                  podTemplate:
                    description: Patches these pods with a strategic merge, as `kubectl patch` would. It is applied after
                      `spec.podTemplate`.
                    properties:
                      metadata:
                        description: Adds labels and annotations to the pods.
                        properties:
                          annotations:
                            additionalProperties:
                              type: string
                            description: These annotations are added to the pods.
                            type: object
                          labels:
                            additionalProperties:
                              type: string
                            description: These labels are added to the pods.
                            type: object
                        type: object
                      spec:
                        description: Takes any part of a Kubernetes pod spec, such as `nodeSelector` or `tolerations`.
                          Quartet's container is named `main`.
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                    type: object
                  replicas:
                    default: 1
                    description: Sets the number of pods, or with `nodes` the number of groups of pods.
                    maximum: 1000
                    minimum: 1
                    type: integer
                  resources:
                    description: Sets the CPU and memory requests and limits of each pod.
                    properties:
                      limits:
                        additionalProperties:
                          anyOf:
                          - enum:
                            - write a fraction in quotes or with a unit, as '0.5' or 500m
                          - multipleOf: 1
                          minimum: 0
                          pattern: ^[0-9]+(\.[0-9]+)?(m|[kMGTP]|[KMGTP]i)?$
                          x-kubernetes-int-or-string: true
                        description: Each pod may use at most this much. A worker sizes its threads by `cpu` and its caches
                          by `memory`.
                        maxProperties: 8
                        type: object
                        x-kubernetes-validations:
                        - message: takes cpu, memory and ephemeral-storage; GPUs follow from dataParallel and tensorParallel,
                            and other resources go in podTemplate
                          rule: self.all(name, name in ['cpu', 'memory', 'ephemeral-storage'])
                      requests:
                        additionalProperties:
                          anyOf:
                          - enum:
                            - write a fraction in quotes or with a unit, as '0.5' or 500m
                          - multipleOf: 1
                          minimum: 0
                          pattern: ^[0-9]+(\.[0-9]+)?(m|[kMGTP]|[KMGTP]i)?$
                          x-kubernetes-int-or-string: true
                        description: The scheduler reserves this `cpu`, `memory` and `ephemeral-storage` for each pod.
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
                        !(name in self.requests && name in self.limits) || !isQuantity(string(self.requests[name])) ||
                        !isQuantity(string(self.limits[name])) || !quantity(string(self.requests[name])).isGreaterThan(quantity(string(self.limits[name]))))'
                  stallTimeout:
                    default: 120s
                    description: Ranks that finish no step for this long are considered hung, and are restarted. Loading
                      a model is given more time.
                    maxLength: 20
                    type: string
                    x-kubernetes-validations:
                    - message: must be a duration above zero, such as 90s or 1m30s
                      rule: self.matches(r'^(([0-9]+[hms])*[1-9][0-9]*[hms]([0-9]+[hms])*)$')
                  tensorParallel:
                    default: 1
                    description: Sets the degree of tensor parallelism, which is how many ranks (one GPU each, on CUDA)
                      share one copy of each model. A model that cannot be sharded this many ways runs whole on one rank.
                    maximum: 64
                    minimum: 1
                    type: integer
                type: object
                x-kubernetes-validations:
                - message: takes either replicas or autoscaling
                  rule: '!has(self.autoscaling) || self.replicas == 1'
                - message: each pod gets an equal share of the ranks, so nodes must divide dataParallel times tensorParallel
                  rule: self.nodes < 1 || self.dataParallel * self.tensorParallel % self.nodes == 0
                - message: an external autoscaler would add single pods, so it cannot go with nodes
                  rule: self.nodes == 1 || !has(self.autoscaling) || !self.autoscaling.external
              rolloutTimeout:
                default: 30m
                description: 'A rolling update is rolled back if this long passes without progress: no new pod is scheduled,
                  started or ready, no model loads, and no byte is downloaded.'
                maxLength: 20
                type: string
                x-kubernetes-validations:
                - message: must be a duration above zero, such as 90s or 1m30s
                  rule: self.matches(r'^(([0-9]+[hms])*[1-9][0-9]*[hms]([0-9]+[hms])*)$')
              storage:
                description: Configures how workers download `s3://` and `oci://` models. They are cached beside those
                  of the hub.
                properties:
                  oci:
                    description: Configures `oci://` models.
                    properties:
                      plainHttp:
                        default: []
                        description: Lists the registries that have no TLS, each as it stands in a model's `uri`.
                        items:
                          maxLength: 260
                          type: string
                          x-kubernetes-validations:
                          - message: must be host or host:port
                            rule: self.matches(r'^([-a-z0-9.]+(:[0-9]{1,5})?)$')
                        maxItems: 16
                        type: array
                      pullSecret:
                        description: Names a Secret of the type `kubernetes.io/dockerconfigjson`, as for pulling images.
                        maxLength: 253
                        type: string
                        x-kubernetes-validations:
                        - message: must be the name of an object in the same namespace
                          rule: self.matches(r'^([a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*)$')
                    type: object
                  s3:
                    description: Configures `s3://` models.
                    properties:
                      endpoint:
                        description: Gives the URL of a store other than Amazon's, such as `http://minio.storage:9000`.
                        maxLength: 512
                        type: string
                        x-kubernetes-validations:
                        - message: must be an http or https URL
                          rule: self.matches(r'^(https?://[^ /]+(/[^ ]*)?)$')
                        - message: must hold no password
                          rule: '!self.contains(''@'')'
                      region:
                        description: Names the buckets' region. The default is `us-east-1`.
                        maxLength: 64
                        type: string
                        x-kubernetes-validations:
                        - message: must be a region's name
                          rule: self.matches(r'^([-a-zA-Z0-9_]+)$')
                      secret:
                        description: Names a Secret with `AWS_ACCESS_KEY_ID`, `AWS_SECRET_ACCESS_KEY` and perhaps `AWS_SESSION_TOKEN`.
                          By default the pod's own identity is used if it has one, and requests are otherwise anonymous.
                        maxLength: 253
                        type: string
                        x-kubernetes-validations:
                        - message: must be the name of an object in the same namespace
                          rule: self.matches(r'^([a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*)$')
                    type: object
                type: object
              suspend:
                default: false
                description: Stops every pod, the gateway's too, and keeps the resource with its Service, its token and
                  its models' commits. Open requests are finished first. No request wakes a suspended resource.
                type: boolean
              tracing:
                description: Makes the pods export OpenTelemetry traces. By default they export none.
                properties:
                  endpoint:
                    description: Traces go to the collector at this base URL, such as `http://collector.monitoring:4318`.
                      It must take OTLP over HTTP.
                    maxLength: 512
                    type: string
                    x-kubernetes-validations:
                    - message: must be an http or https URL
                      rule: self.matches(r'^(https?://[^ /]+(/[^ ]*)?)$')
                  samplePercent:
                    default: 100
                    description: This percentage of requests is traced. A request whose caller has already made a sampling
                      decision follows that decision instead.
                    maximum: 100
                    minimum: 0
                    type: integer
                required:
                - endpoint
                type: object
              visual:
                description: Runs the vision encoders, which encode images, in pods of their own. If this role is left
                  out, they run in the prefill pods, or in the decode pods if prefill is left out too.
                properties:
                  autoscaling:
                    description: Scales the role with its load, in place of a fixed `replicas`.
                    properties:
                      external:
                        default: false
                        description: Leaves the Deployment's replica count to a HorizontalPodAutoscaler (HPA) or to KEDA.
                        type: boolean
                      maxReplicas:
                        description: There are never more pods than this.
                        maximum: 1000
                        minimum: 1
                        type: integer
                      minReplicas:
                        default: 1
                        description: 'The role never has fewer pods than this. 0 allows scale to zero: the gateway then
                          holds a request while a pod is started for it.'
                        maximum: 1000
                        minimum: 0
                        type: integer
                      scaleDownDelay:
                        default: 5m
                        description: A pod is stopped only after fewer pods have been enough for this long.
                        maxLength: 20
                        type: string
                        x-kubernetes-validations:
                        - message: must be a duration above zero, such as 90s or 1m30s
                          rule: self.matches(r'^(([0-9]+[hms])*[1-9][0-9]*[hms]([0-9]+[hms])*)$')
                      targetQueue:
                        default: 4
                        description: The role is scaled so that each pod has about this many requests, or media files,
                          running or waiting. Decode also scales to keep its KV cache under 80% full.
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
                    description: Sets the degree of data parallelism, which is how many copies of each model run in one
                      pod. On CUDA a pod gets `dataParallel` times `tensorParallel` GPUs, divided by `nodes`.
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
                    description: Overrides each model's `dtype` for the encoder that runs in this role.
                    enum:
                    - auto
                    - float32
                    - float16
                    - bfloat16
                    type: string
                  embeddingCacheSize:
                    description: Sets the bytes of each pod's embedding cache, which saves encoding an image or a recording
                      that is sent again. The default is 256Mi or 5% of the pod's memory, whichever is less.
                    minimum: 0
                    pattern: ^[0-9]+(\.[0-9]+)?([kMGTP]|[KMGTP]i)?$
                    x-kubernetes-int-or-string: true
                  maxBatchSize:
                    description: Limits the batch of each model in each data-parallel replica. For prefill and decode,
                      it is the requests that run at once, embeddings and scores too, and the default is 64 on the CPU
                      and 256 on CUDA. For visual and audio, it is the tiles, images or audio windows in one encoder pass,
                      and the default is 8, or fewer if they would take over 15% of the memory. It also holds for the
                      stage of a role that is left out and runs here, if that stage counts the same thing.
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                  maxWaiting:
                    default: 512
                    description: At most this many requests, or media files, queue for one model in one pod, at each stage
                      that the role runs. Any more are refused with a 429.
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                  nodes:
                    default: 1
                    description: Spreads the ranks evenly over a [group](nodes.md) of this many pods, for a model that
                      no one node can hold. The pods are then those of a StatefulSet, and `replicas` and `autoscaling`
                      count groups.
                    maximum: 64
                    minimum: 1
                    type: integer
                  podTemplate:
                    description: Patches these pods with a strategic merge, as `kubectl patch` would. It is applied after
                      `spec.podTemplate`.
                    properties:
                      metadata:
                        description: Adds labels and annotations to the pods.
                        properties:
                          annotations:
                            additionalProperties:
                              type: string
                            description: These annotations are added to the pods.
                            type: object
                          labels:
                            additionalProperties:
                              type: string
                            description: These labels are added to the pods.
                            type: object
                        type: object
                      spec:
                        description: Takes any part of a Kubernetes pod spec, such as `nodeSelector` or `tolerations`.
                          Quartet's container is named `main`.
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                    type: object
                  quantization:
                    default: none
                    description: '`int8` quantizes the weights of each model''s encoder in this role, as they are loaded.'
                    enum:
                    - none
                    - int8
                    type: string
                  replicas:
                    default: 1
                    description: Sets the number of pods, or with `nodes` the number of groups of pods.
                    maximum: 1000
                    minimum: 1
                    type: integer
                  resources:
                    description: Sets the CPU and memory requests and limits of each pod.
                    properties:
                      limits:
                        additionalProperties:
                          anyOf:
                          - enum:
                            - write a fraction in quotes or with a unit, as '0.5' or 500m
                          - multipleOf: 1
                          minimum: 0
                          pattern: ^[0-9]+(\.[0-9]+)?(m|[kMGTP]|[KMGTP]i)?$
                          x-kubernetes-int-or-string: true
                        description: Each pod may use at most this much. A worker sizes its threads by `cpu` and its caches
                          by `memory`.
                        maxProperties: 8
                        type: object
                        x-kubernetes-validations:
                        - message: takes cpu, memory and ephemeral-storage; GPUs follow from dataParallel and tensorParallel,
                            and other resources go in podTemplate
                          rule: self.all(name, name in ['cpu', 'memory', 'ephemeral-storage'])
                      requests:
                        additionalProperties:
                          anyOf:
                          - enum:
                            - write a fraction in quotes or with a unit, as '0.5' or 500m
                          - multipleOf: 1
                          minimum: 0
                          pattern: ^[0-9]+(\.[0-9]+)?(m|[kMGTP]|[KMGTP]i)?$
                          x-kubernetes-int-or-string: true
                        description: The scheduler reserves this `cpu`, `memory` and `ephemeral-storage` for each pod.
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
                        !(name in self.requests && name in self.limits) || !isQuantity(string(self.requests[name])) ||
                        !isQuantity(string(self.limits[name])) || !quantity(string(self.requests[name])).isGreaterThan(quantity(string(self.limits[name]))))'
                  stallTimeout:
                    default: 120s
                    description: Ranks that finish no step for this long are considered hung, and are restarted. Loading
                      a model is given more time.
                    maxLength: 20
                    type: string
                    x-kubernetes-validations:
                    - message: must be a duration above zero, such as 90s or 1m30s
                      rule: self.matches(r'^(([0-9]+[hms])*[1-9][0-9]*[hms]([0-9]+[hms])*)$')
                  tensorParallel:
                    default: 1
                    description: Sets the degree of tensor parallelism, which is how many ranks (one GPU each, on CUDA)
                      share one copy of each model. A model that cannot be sharded this many ways runs whole on one rank.
                    maximum: 64
                    minimum: 1
                    type: integer
                type: object
                x-kubernetes-validations:
                - message: takes either replicas or autoscaling
                  rule: '!has(self.autoscaling) || self.replicas == 1'
                - message: each pod gets an equal share of the ranks, so nodes must divide dataParallel times tensorParallel
                  rule: self.nodes < 1 || self.dataParallel * self.tensorParallel % self.nodes == 0
                - message: an external autoscaler would add single pods, so it cannot go with nodes
                  rule: self.nodes == 1 || !has(self.autoscaling) || !self.autoscaling.external
            required:
            - models
            type: object
          status:
            description: The status is what the operator last observed of the pods and the models.
            properties:
              aliases:
                description: Describes each alias.
                items:
                  description: An entry of `status.aliases` describes one alias.
                  properties:
                    message:
                      description: Says why a target cannot answer. The other targets get its requests meanwhile.
                      type: string
                    name:
                      description: Requests ask for the alias by this name.
                      type: string
                    state:
                      description: An alias is `Ready` when one of its targets that has a weight can answer.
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
              conditions:
                description: The conditions say whether requests are answered, whether a rollout is under way, and what
                  is wrong.
                items:
                  description: A condition says whether one thing is true of the resource, and why.
                  properties:
                    lastTransitionTime:
                      description: The condition's `status` last changed at this time.
                      format: date-time
                      type: string
                    message:
                      description: Gives the cause in full, for a person to read.
                      type: string
                    observedGeneration:
                      description: The condition was evaluated for this generation of the spec.
                      type: integer
                    reason:
                      description: Gives the cause in one word, for programs to read.
                      type: string
                    status:
                      description: Says whether the condition holds.
                      enum:
                      - 'True'
                      - 'False'
                      type: string
                    type:
                      description: The type is `Ready`, `Progressing` or `Degraded`.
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
                description: Describes each model.
                items:
                  description: An entry of `status.models` describes one model.
                  properties:
                    adapters:
                      description: Describes each of the model's adapters.
                      items:
                        description: An entry of a model's `adapters` describes one LoRA adapter.
                        properties:
                          commit:
                            description: All pods use this version of a downloaded adapter.
                            type: string
                          message:
                            description: Says on which role the adapter failed, and why.
                            type: string
                          name:
                            description: Requests ask for the adapter by this name.
                            type: string
                          state:
                            description: An adapter is `Ready` when a pod has fetched it, and found that it fits its model.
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
                    commit:
                      description: 'All pods use this version of a downloaded model: a commit of the hub, an image''s
                        digest, or a hash of the objects'' ETags.'
                      type: string
                    message:
                      description: Says on which role the model failed and why, or what it is waiting for, such as a download.
                      type: string
                    name:
                      description: Requests ask for the model by this name.
                      type: string
                    notes:
                      description: Lists what works, but not as the spec asks, such as a `tensorParallel` that the model
                        cannot be sharded for, and any sampling that the checkpoint recommends and requests do not get.
                      items:
                        type: string
                      type: array
                    resident:
                      default: false
                      description: A model is resident when each of its parts is in the memory of some pod.
                      type: boolean
                    state:
                      description: A model is `Ready` when a gateway can answer requests for it, even if it must be loaded
                        first.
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
                description: The operator last saw this generation of the spec.
                type: integer
              readyModels:
                description: Counts the ready models out of those that the spec lists.
                type: string
              readyPods:
                description: Counts the ready pods out of those that there should be, such as `5/5`.
                type: string
              residentModels:
                description: Names the models that are in memory.
                type: string
              roles:
                description: Describes each group of pods.
                items:
                  description: An entry of `status.roles` describes the pods of one role, or those of the gateway.
                  properties:
                    gpusPerPod:
                      description: Each pod has a limit of this many GPUs.
                      type: integer
                    name:
                      description: Names the role, or is `gateway`.
                      type: string
                    readyReplicas:
                      description: This many of the role's pods are ready.
                      type: integer
                    replicas:
                      description: The role should have this many pods.
                      type: integer
                    stages:
                      description: 'Lists the stages that these pods run: their own, and those of the roles that the spec
                        leaves out.'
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
                description: OpenAI clients inside the cluster use this as their base URL.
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
