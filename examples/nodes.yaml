# One replica over two nodes of eight GPUs. docs/nodes.md says what network this needs.
apiVersion: quartet.dev/v1alpha1
kind: ModelDeployment
metadata: {name: large}
spec:
  models:
    - {name: chat, uri: "hf://meta-llama/Llama-3.1-405B-Instruct"}
  hub: {tokenSecret: hf-token, cacheClaim: hub-cache} # a ReadWriteMany claim, so that the weights are downloaded once
  decode: {nodes: 2, tensorParallel: 16}
