# As built from ../Dockerfile, and pushed to a registry of yours.
image: ""
# A hub name, or a path in one of `volumes`.
model: ""
# Further flags of `meshserve serve`, such as [--tensor-parallel-size, "8"].
args: []
env: []

# Whole servers, behind one Service.
replicas: 1
# The pods of each. With more than one, `secrets.cluster` is required, and `args` must spread the model over them.
hosts: 1
resources:
  limits:
    nvidia.com/gpu: 1

# The names of Secrets.
secrets:
  # With the key `api-key`.
  apiKey: ""
  # With the key `token`.
  huggingFace: ""
  # With the key `secret`.
  cluster: ""
  # With `tls.crt`, `tls.key` and `ca.crt`, as cert-manager writes them. It turns on TLS between the hosts.
  clusterTls: ""

cache:
  # A ReadWriteMany claim for models and compiled programs, which all pods share. Without one, each pod starts cold.
  existingClaim: ""
  # Or have the chart make that claim, with this class.
  storageClass: ""
  size: 200Gi

# For downloading, loading and compiling.
startupSeconds: 3600
# For open requests to finish, once a pod is told to stop.
drainSeconds: 60

volumes: []
volumeMounts: []
nodeSelector: {}
tolerations: []
