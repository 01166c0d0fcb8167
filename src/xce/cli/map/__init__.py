"""`xce map`: runs a command on each of many items."""
