{{- if gt (int .Values.hosts) 1 }}
# Gives each replica's first host a name, which the others need before it is ready.
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}-hosts
  labels: {{- include "meshserve.labels" . | nindent 4 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {{- include "meshserve.labels" . | nindent 4 }}
{{- range $replica := until (int .Values.replicas) }}
{{- $leader := printf "%s-%d-server-0.%s-hosts" $.Release.Name $replica $.Release.Name }}
{{- range $component := list "server" "follower" }}
{{- $serves := eq $component "server" }}
{{- $name := printf "%s-%d-%s" $.Release.Name $replica $component }}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ $name }}
  labels: {{- include "meshserve.labels" $ | nindent 4 }}
spec:
  serviceName: {{ $.Release.Name }}-hosts
  podManagementPolicy: Parallel
  # A pod's index is its node rank.
  ordinals: {start: {{ ternary 0 1 $serves }}}
  replicas: {{ ternary 1 (sub $.Values.hosts 1) $serves }}
  # Hosts of two versions refuse each other, so a rolling update would stall. Delete a replica's pods together.
  updateStrategy: {type: OnDelete}
  selector:
    matchLabels:
      {{- include "meshserve.labels" $ | nindent 6 }}
      meshserve/set: {{ $name }}
  template:
    metadata:
      labels:
        {{- include "meshserve.labels" $ | nindent 8 }}
        app.kubernetes.io/component: {{ $component }}
        meshserve/set: {{ $name }}
    spec: {{- include "meshserve.pod" (dict "root" $ "serves" $serves "leader" $leader) | nindent 6 }}
{{- end }}
{{- end }}
{{- end }}
