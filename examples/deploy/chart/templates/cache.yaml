{{- if and .Values.cache.storageClass (not .Values.cache.existingClaim) }}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ include "meshserve.claim" . }}
  labels: {{- include "meshserve.labels" . | nindent 4 }}
spec:
  accessModes: [ReadWriteMany]
  storageClassName: {{ .Values.cache.storageClass | quote }}
  resources: {requests: {storage: {{ .Values.cache.size | quote }}}}
{{- end }}
