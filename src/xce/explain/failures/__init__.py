"""What follows a failure: its causes for `xce why`, the plan of `xce rerun`, and the command that would help."""
