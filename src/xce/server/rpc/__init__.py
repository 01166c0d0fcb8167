"""The handlers of the requests in `xce.protocol.requests`, which serve the Python API, the dashboard and `xce`.

The daemon decides who may see what, never the client. Long work yields to the event loop between batches.
"""
