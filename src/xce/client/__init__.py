"""What a b* command loads: a way to reach the daemon, and nothing else.

Starting Python is most of a command's time, so `command` and `wire` import only modules that are built in or that
the interpreter has loaded already. The other modules here are imported at the moment they are needed.
"""
