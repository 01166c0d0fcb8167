"""Polls FlexLM licence servers. `xce.core.scheduler.resources.licences` accounts for what they report."""
