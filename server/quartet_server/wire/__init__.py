"""The messages between the gateway and the workers, and between a worker and its ranks, and how they are sent."""
