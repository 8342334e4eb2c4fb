"""The process that computes. It holds the weights and runs the engine, for the worker that started it."""
