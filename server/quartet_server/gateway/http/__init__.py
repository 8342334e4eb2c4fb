"""What every HTTP request passes through: keys, limits, body parsing and media fetching."""
