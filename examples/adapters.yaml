# Two LoRA adapters beside their model. Requests name `legal`, `support` or `chat`.
# Each folder holds what peft's save_pretrained writes.
apiVersion: quartet.dev/v1alpha1
kind: ModelDeployment
metadata: {name: adapters}
spec:
  device: cpu
  models:
    - name: chat
      uri: hf://HuggingFaceTB/SmolLM2-135M-Instruct
      adapters:
        - {name: legal, uri: "pvc://models/adapters/legal"}
        - {name: support, uri: "pvc://models/adapters/support"}
