{{- define "quartet.monitoringMetadata" -}}
name: {{ .Release.Name }}
namespace: {{ .Release.Namespace | quote }}
labels: {{- include "quartet.labels" . | nindent 2 }}
  {{- with .Values.monitoring.labels }}{{ toYaml . | nindent 2 }}{{ end }}
{{- end }}
{{- if .Values.monitoring.podMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata: {{- include "quartet.monitoringMetadata" . | nindent 2 }}
spec:
  {{- with .Values.watchNamespace }}
  namespaceSelector: {matchNames: [{{ . | quote }}]}
  {{- else }}
  namespaceSelector: {any: true}
  {{- end }}
  selector:
    matchLabels: {app.kubernetes.io/managed-by: quartet-operator}
  podMetricsEndpoints:
    - port: http
      relabelings:
        - {sourceLabels: [__meta_kubernetes_pod_label_quartet_dev_deployment], targetLabel: quartet_deployment}
        - {sourceLabels: [__meta_kubernetes_pod_label_quartet_dev_role], targetLabel: quartet_role}
{{- end }}
{{- if .Values.monitoring.alertRules }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata: {{- include "quartet.monitoringMetadata" . | nindent 2 }}
spec: {{- .Files.Get "files/alerts.yaml" | nindent 2 }}
{{- end }}
{{- if .Values.monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata: {{- include "quartet.monitoringMetadata" . | nindent 2 }}
    grafana_dashboard: "1"
data:
  quartet.json: {{ .Files.Get "files/dashboard.json" | quote }}
{{- end }}
