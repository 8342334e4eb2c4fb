# `make images` builds these three. For a cluster other than kind, push them to your registry and name them here.
images:
  operator: quartet-operator:0.1.0
  cpu: quartet-server:0.1.0-cpu # the gateway, and workers with `device: cpu`
  cuda: quartet-server:0.1.0-cuda # workers with `device: cuda`
  pullPolicy: IfNotPresent
  # Names of Secrets. Each must exist in the operator's namespace and in every ModelDeployment's.
  pullSecrets: []

crd:
  # False if you apply crds/ yourself. `helm uninstall` keeps the CRD either way.
  install: true

# Serve only this namespace, with a Role there in place of a ClusterRole. Empty serves all.
watchNamespace: ""

networkPolicy:
  # Workers accept only their own ModelDeployment's pods, the operator, and these namespaces.
  enabled: true
  scraperNamespaces: [monitoring]
  # True if the pods are in Istio's ambient mesh: the same callers may use port 15008, and its probes are let in.
  istioAmbient: false

rbac:
  # Gives the cluster's roles `admin` and `edit` the right to write ModelDeployments, and `view` to read them.
  # true, false or auto. With auto, a release that has `watchNamespace` and no CRD leaves this to the one with the CRD.
  aggregateRoles: auto

# The pods of every ModelDeployment.
pods:
  # Sets fsGroup on workers that write to `hub.cacheClaim`. true, false or auto, which is false only on OpenShift.
  fsGroup: auto

monitoring:
  # The first two need the Prometheus Operator's CRDs.
  podMonitor: false
  alertRules: false
  # A ConfigMap with the label that Grafana's sidecar looks for.
  dashboard: false
  # Added to all three, for the selectors of your Prometheus.
  labels: {}

# The operator's own pod. A ModelDeployment's pods are set in its spec.
operator:
  resources:
    requests: {cpu: 50m, memory: 128Mi}
    limits: {memory: 512Mi}
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  priorityClassName: ""
