{{- $name := printf "%s-test" (.Release.Name | trunc 40 | trimSuffix "-") }}
{{- $namespace := .Values.watchNamespace | default .Release.Namespace }}
{{- define "quartet.testHook" -}}
helm.sh/hook: test
helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
{{- end }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  annotations: {{- include "quartet.testHook" . | nindent 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $name }}
  namespace: {{ $namespace | quote }}
  annotations: {{- include "quartet.testHook" . | nindent 4 }}
rules:
  - apiGroups: [quartet.dev]
    resources: [modeldeployments]
    resourceNames: [{{ $name }}]
    verbs: [get, create, patch, delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $name }}
  namespace: {{ $namespace | quote }}
  annotations: {{- include "quartet.testHook" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ .Release.Namespace | quote }}}
---
apiVersion: v1
kind: Pod
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  annotations: {{- include "quartet.testHook" . | nindent 4 }}
    helm.sh/hook-weight: "1"
spec:
  restartPolicy: Never
  serviceAccountName: {{ $name }}
  securityContext:
    runAsNonRoot: true
    seccompProfile: {type: RuntimeDefault}
  {{- with .Values.images.pullSecrets }}
  imagePullSecrets:
    {{- range . }}
    - name: {{ . | quote }}
    {{- end }}
  {{- end }}
  containers:
    - name: test
      image: {{ .Values.images.operator | quote }}
      imagePullPolicy: {{ .Values.images.pullPolicy }}
      command: [python, -m, quartet_operator.kube.selftest, {{ $namespace | quote }}, {{ $name }}]
      securityContext:
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
        readOnlyRootFilesystem: true
