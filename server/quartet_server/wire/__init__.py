"""How the gateway and the workers talk to each other, and how both run as HTTP servers."""
