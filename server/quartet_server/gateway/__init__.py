"""The OpenAI-compatible front door. It never imports torch."""
