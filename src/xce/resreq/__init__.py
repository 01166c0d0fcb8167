"""The requirement language: `select[..] rusage[..] span[..]` and the rest."""
