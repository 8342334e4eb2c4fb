"""OpenAI's dialect: its routes, its request schemas, and the shapes of its answers."""
