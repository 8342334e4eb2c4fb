{{- $aggregate := dig "rbac" "aggregateRoles" "auto" .Values.AsMap | toString }}
{{- /* A release that makes nothing else for the whole cluster may be installed by someone who has no right to. */}}
{{- $isClusterWide := or .Values.crd.install (empty .Values.watchNamespace) }}
{{- if or (eq $aggregate "true") (and (eq $aggregate "auto") $isClusterWide) }}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ .Release.Name }}-modeldeployments-view
  labels: {{- include "quartet.labels" . | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-view: "true"
rules:
  - apiGroups: [quartet.dev]
    resources: [modeldeployments, modeldeployments/status]
    verbs: [get, list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ .Release.Name }}-modeldeployments-edit
  labels: {{- include "quartet.labels" . | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-edit: "true"
    rbac.authorization.k8s.io/aggregate-to-admin: "true"
rules:
  # Only the operator writes the status.
  - apiGroups: [quartet.dev]
    resources: [modeldeployments]
    verbs: [get, list, watch, create, update, patch, delete, deletecollection]
{{- end }}
