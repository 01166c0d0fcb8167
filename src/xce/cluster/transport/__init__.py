"""Messaging between the nodes and the leader, over NATS.

The layers, from the bottom: `bus` sends messages that may be lost, `channel` makes them a reliable ordered stream, and
`multiplexer` carries many client connections in one channel. `messages` and `subjects` define what is sent, and where.
"""
