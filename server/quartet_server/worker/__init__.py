"""A worker pod: an HTTP process in front of the rank processes that hold the models."""
