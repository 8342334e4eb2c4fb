{{- $kind := ternary "ClusterRole" "Role" (empty .Values.watchNamespace) -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "quartet.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "quartet.labels" . | nindent 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata:
  {{- with .Values.watchNamespace }}
  namespace: {{ . | quote }}
  {{- end }}
  name: {{ include "quartet.name" . }}
  labels: {{- include "quartet.labels" . | nindent 4 }}
rules:
  - apiGroups: [quartet.dev]
    resources: [modeldeployments]
    verbs: [get, list, watch]
  - apiGroups: [quartet.dev]
    resources: [modeldeployments/status]
    verbs: [patch]
  # Where the API server checks owner references, it asks for this. The operator sets no finalizer.
  - apiGroups: [quartet.dev]
    resources: [modeldeployments/finalizers]
    verbs: [update]
  - apiGroups: [apps]
    resources: [deployments, statefulsets]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [""]
    resources: [configmaps, services]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [policy]
    resources: [poddisruptionbudgets]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [networking.k8s.io]
    resources: [networkpolicies]
    verbs: [get, list, watch, create, patch, delete]
  # For each deployment's token and last good version. Setting an owner reference can need `delete`.
  - apiGroups: [""]
    resources: [secrets]
    verbs: [get, create, patch, delete]
  # An annotation has the kubelet pass a changed list of models on to a pod at once.
  # A StatefulSet's pods are deleted in a rollout, so that a group is replaced as one.
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch, patch, delete]
  # Only a pod's Events say that a volume cannot be mounted.
  - apiGroups: [""]
    resources: [events]
    verbs: [create, list]
  # Pods get no default request for a resource that one of these covers.
  - apiGroups: [""]
    resources: [limitranges, resourcequotas]
    verbs: [list]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata:
  {{- with .Values.watchNamespace }}
  namespace: {{ . | quote }}
  {{- end }}
  name: {{ include "quartet.name" . }}
  labels: {{- include "quartet.labels" . | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: {{ $kind }}
  name: {{ include "quartet.name" . }}
subjects:
  - kind: ServiceAccount
    name: {{ include "quartet.name" . }}
    namespace: {{ .Release.Namespace | quote }}
