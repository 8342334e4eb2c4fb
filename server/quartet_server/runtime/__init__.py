"""What every process needs: its start and end, logs, traces and resource limits."""
