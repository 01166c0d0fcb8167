"""The real controller on virtual hosts and time: a shell to try things in, and the replay of workloads."""
