"""What the operator and the pods agree on. This package needs only pydantic, and is all that the operator imports."""
