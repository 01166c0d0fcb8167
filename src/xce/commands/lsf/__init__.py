"""LSF's b* and ls* commands."""
