"""The data plane: the gateway, the workers and the engine."""
