"""Elastic hosts in a shared cluster: the providers, and the leader's calls to them."""
