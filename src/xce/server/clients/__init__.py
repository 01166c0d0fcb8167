"""The daemon's side of client connections: the socket, b* commands, interactive jobs, and blaunch's tasks."""
