"""The asyncio shell around the controller: sockets, identity, the journal and the worker."""
