{{- if eq (int .Values.hosts) 1 }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ .Release.Name }}
  labels: {{- include "meshserve.labels" . | nindent 4 }}
spec:
  replicas: {{ .Values.replicas }}
  progressDeadlineSeconds: {{ add .Values.startupSeconds 60 }}
  selector:
    matchLabels: {{- include "meshserve.labels" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "meshserve.labels" . | nindent 8 }}
        app.kubernetes.io/component: server
    spec: {{- include "meshserve.pod" (dict "root" . "serves" true "leader" "") | nindent 6 }}
{{- end }}
