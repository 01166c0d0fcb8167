"""Elastic hosts: how many machines would help, and what becomes of each request and machine."""
