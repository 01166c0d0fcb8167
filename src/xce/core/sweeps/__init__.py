"""Sweeps (`xce map`): one job of many small items, which run on hosts in chunks."""
