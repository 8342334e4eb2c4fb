"""`quartet bench`: a load test of any OpenAI-compatible server."""
