"""The data plane: the gateway, the workers and the engine."""

import os

# Otherwise onnxruntime reports to Microsoft as it starts, which is before its own switch can be called.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
