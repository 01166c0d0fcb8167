"""The checks of `xce doctor`. They change nothing, and each failure names its fix."""
