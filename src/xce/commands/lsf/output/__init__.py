"""LSF's output formats."""
