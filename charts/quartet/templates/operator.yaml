{{- /* `helm upgrade --reuse-values` brings no default for a value that the installed release did not have. */ -}}
{{- $fsGroup := dig "pods" "fsGroup" "auto" .Values.AsMap | toString -}}
{{- $isOpenShift := .Capabilities.APIVersions.Has "security.openshift.io/v1" -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "quartet.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "quartet.labels" . | nindent 4 }}
spec:
  # Never two at once. It is not on the request path, so a gap only delays scaling and waking.
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: {{- include "quartet.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "quartet.labels" . | nindent 8 }}
      {{- with .Values.operator.podAnnotations }}
      annotations: {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      serviceAccountName: {{ include "quartet.name" . }}
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      {{- with .Values.images.pullSecrets }}
      imagePullSecrets:
        {{- range . }}
        - name: {{ . | quote }}
        {{- end }}
      {{- end }}
      {{- range $field := list "nodeSelector" "tolerations" "affinity" "priorityClassName" }}
      {{- with index $.Values.operator $field }}
      {{ $field }}: {{ toJson . }}
      {{- end }}
      {{- end }}
      containers:
        - name: operator
          image: {{ .Values.images.operator | quote }}
          imagePullPolicy: {{ .Values.images.pullPolicy }}
          args:
            - --cpu-image={{ .Values.images.cpu }}
            - --cuda-image={{ .Values.images.cuda }}
            - --pull-policy={{ .Values.images.pullPolicy }}
            {{- range .Values.images.pullSecrets }}
            - --pull-secret={{ . }}
            {{- end }}
            {{- with .Values.watchNamespace }}
            - --watch-namespace={{ . }}
            {{- end }}
            {{- if .Values.networkPolicy.enabled }}
            - --own-namespace={{ .Release.Namespace }}
            {{- range .Values.networkPolicy.scraperNamespaces }}
            - --scraper-namespace={{ . }}
            {{- end }}
            {{- if .Values.networkPolicy.istioAmbient }}
            - --istio-ambient
            {{- end }}
            {{- end }}
            {{- if or (eq $fsGroup "false") (and (eq $fsGroup "auto") $isOpenShift) }}
            - --no-fs-group
            {{- end }}
          ports:
            - {name: health, containerPort: 8080}
          startupProbe:
            httpGet: {path: /healthz, port: health}
            periodSeconds: 1
            failureThreshold: 120
          livenessProbe:
            httpGet: {path: /healthz, port: health}
            periodSeconds: 20
            timeoutSeconds: 10
          resources: {{ toJson .Values.operator.resources }}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            readOnlyRootFilesystem: true
