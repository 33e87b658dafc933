{{- define "meshserve.labels" -}}
app.kubernetes.io/name: meshserve
app.kubernetes.io/instance: {{ .Release.Name }}
{{- end }}

{{- define "meshserve.claim" -}}
{{- if .Values.cache.existingClaim }}{{ .Values.cache.existingClaim }}
{{- else if .Values.cache.storageClass }}{{ .Release.Name }}-cache{{ end }}
{{- end }}

{{/* A pod's spec. `serves` is false on the further hosts of a replica, and `leader` names the first, if there are any. */}}
{{- define "meshserve.pod" -}}
{{- $values := .root.Values -}}
# The drain, the wait before it, and time to exit.
terminationGracePeriodSeconds: {{ add $values.drainSeconds 20 }}
# A Service named vllm or meshserve would otherwise set variables that look like settings.
enableServiceLinks: false
securityContext:
  runAsNonRoot: true
  runAsUser: 1000
  fsGroup: 1000
  fsGroupChangePolicy: OnRootMismatch
nodeSelector: {{ toJson $values.nodeSelector }}
tolerations: {{ toJson $values.tolerations }}
containers:
  - name: meshserve
    image: {{ required "image is required" $values.image | quote }}
    command: [meshserve, serve, {{ required "model is required" $values.model | quote }}]
    args:
      - --host=0.0.0.0
      - --port=8000
      - --grpc-port=50051
      - --shutdown-timeout={{ $values.drainSeconds }}
      {{- if .leader }}
      - --nnodes={{ $values.hosts }}
      - --node-rank={{ ternary "0" "$(NODE_RANK)" .serves }}
      - --master-addr={{ .leader }}
      - --startup-timeout={{ $values.startupSeconds }}
      {{- end }}
      {{- range $values.args }}
      - {{ kindIs "string" . | ternary . (toJson .) | quote }}
      {{- end }}
    env:
      - name: POD_IP
        valueFrom: {fieldRef: {fieldPath: status.podIP}}
      - name: VLLM_HOST_IP
        value: $(POD_IP)
      {{- if not .serves }}
      - name: NODE_RANK
        valueFrom: {fieldRef: {fieldPath: "metadata.labels['apps.kubernetes.io/pod-index']"}}
      {{- end }}
      {{- with $values.secrets.apiKey }}
      - name: MESHSERVE_API_KEY
        valueFrom: {secretKeyRef: {name: {{ quote . }}, key: api-key}}
      {{- end }}
      {{- with $values.secrets.huggingFace }}
      - name: HF_TOKEN
        valueFrom: {secretKeyRef: {name: {{ quote . }}, key: token}}
      {{- end }}
      {{- if or .leader $values.secrets.cluster }}
      - name: MESHSERVE_CLUSTER_SECRET
        valueFrom:
          secretKeyRef:
            name: {{ required "secrets.cluster is required with several hosts" $values.secrets.cluster | quote }}
            key: secret
      {{- end }}
      {{- if $values.secrets.clusterTls }}
      - {name: MESHSERVE_CLUSTER_CERTFILE, value: /tls/tls.crt}
      - {name: MESHSERVE_CLUSTER_KEYFILE, value: /tls/tls.key}
      - {name: MESHSERVE_CLUSTER_CA_CERTS, value: /tls/ca.crt}
      {{- end }}
      {{- range $values.env }}
      - {{ toJson . }}
      {{- end }}
    resources: {{ toJson $values.resources }}
    securityContext:
      allowPrivilegeEscalation: false
      capabilities: {drop: [ALL]}
    lifecycle:
      # Lets the Service stop sending requests before the server stops taking them.
      preStop: {exec: {command: [sleep, "5"]}}
    {{- if .serves }}
    ports:
      - {name: http, containerPort: 8000}
      - {name: grpc, containerPort: 50051}
    startupProbe:
      httpGet: {path: /health, port: http}
      periodSeconds: 5
      failureThreshold: {{ div (add $values.startupSeconds 4) 5 }}
    readinessProbe:
      httpGet: {path: /health, port: http}
      periodSeconds: 5
      timeoutSeconds: 5
    # A server whose engine hangs exits by itself. This is for its front end.
    livenessProbe:
      httpGet: {path: /live, port: http}
      periodSeconds: 10
      timeoutSeconds: 10
      failureThreshold: 6
    {{- end }}
    volumeMounts:
      - {name: cache, mountPath: /cache}
      # NCCL's, within a host.
      - {name: shm, mountPath: /dev/shm}
      {{- if $values.secrets.clusterTls }}
      - {name: tls, mountPath: /tls, readOnly: true}
      {{- end }}
      {{- range $values.volumeMounts }}
      - {{ toJson . }}
      {{- end }}
volumes:
  - name: cache
    {{- with include "meshserve.claim" .root }}
    persistentVolumeClaim: {claimName: {{ quote . }}}
    {{- else }}
    emptyDir: {}
    {{- end }}
  - {name: shm, emptyDir: {medium: Memory}}
  {{- with $values.secrets.clusterTls }}
  - {name: tls, secret: {secretName: {{ quote . }}}}
  {{- end }}
  {{- range $values.volumes }}
  - {{ toJson . }}
  {{- end }}
{{- end }}
