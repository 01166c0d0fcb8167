"""Process-level support for the daemons: the home folder, logging, garbage collection and the journal's host."""
