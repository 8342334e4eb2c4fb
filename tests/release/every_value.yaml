# Chart values in which none has its default. record.py copies them into a release's folder.
images:
  operator: registry.example/operator:1
  cpu: registry.example/server:1-cpu
  cuda: registry.example/server:1-cuda
  pullPolicy: Always
  pullSecrets: [registry]
crd: {install: false}
watchNamespace: team-a
networkPolicy:
  enabled: false
  scraperNamespaces: [prometheus]
  istioAmbient: true
rbac: {aggregateRoles: true}
pods: {fsGroup: false}
monitoring:
  podMonitor: true
  alertRules: true
  dashboard: true
  labels: {release: prometheus}
operator:
  resources:
    limits: {memory: 1Gi}
  podAnnotations: {example.com/note: kept}
  nodeSelector: {example.com/pool: system}
  tolerations: [{key: example.com/system, operator: Exists}]
  affinity:
    nodeAffinity:
      requiredDuringSchedulingIgnoredDuringExecution:
        nodeSelectorTerms: [{matchExpressions: [{key: example.com/zone, operator: Exists}]}]
  priorityClassName: important
