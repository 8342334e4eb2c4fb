"""What the operator and the pods agree on. It needs pydantic alone, and is all that the operator may import."""
