"""What the two dialects for agents, Responses and Messages, have in common."""
