"""OpenAI's Realtime API: a spoken conversation over a WebSocket.

`route` takes the connection, and `session` acts on each of the client's events. All that a session knows is in its
`config` and its `history`, so it outlasts any worker: each transcript and each answer is an ordinary request.
"""
