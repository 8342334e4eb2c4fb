apiVersion: v2
name: quartet
description: The operator that serves multimodal models as visual, audio, prefill and decode pods.
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"
