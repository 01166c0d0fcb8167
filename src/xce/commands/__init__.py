"""The `b*` and `ls*` commands: words to requests, replies to text. No I/O: see `effects`."""
