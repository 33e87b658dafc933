apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}
  labels: {{- include "meshserve.labels" . | nindent 4 }}
spec:
  selector:
    {{- include "meshserve.labels" . | nindent 4 }}
    app.kubernetes.io/component: server
  ports:
    - {name: http, port: 8000, targetPort: http}
    - {name: grpc, port: 50051, targetPort: grpc, appProtocol: kubernetes.io/h2c}
