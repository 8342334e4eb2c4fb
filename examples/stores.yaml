# Weights from an object store and from a registry. The Secrets are made with:
#   kubectl create secret generic s3-keys --from-literal=AWS_ACCESS_KEY_ID=... --from-literal=AWS_SECRET_ACCESS_KEY=...
#   kubectl create secret docker-registry registry --docker-server=registry.example --docker-username=... --docker-password=...
apiVersion: quartet.dev/v1alpha1
kind: ModelDeployment
metadata: {name: stores}
spec:
  device: cpu
  models:
    - {name: chat, uri: "s3://models/chat/v2"}
    - {name: embed, uri: "oci://registry.example/models/embed:v1"}
  storage:
    s3: {endpoint: "http://minio.storage:9000", secret: s3-keys}
    oci: {pullSecret: registry}
