"""The client side of the b* commands: it sends argv to the daemon, and prints what comes back.

`command` is the entry point, `wire` the connection, and `locations` finds the cluster. Starting Python is most of a
command's time, so these import only modules that are built in or already loaded. The other modules are imported when
they are needed.
"""
