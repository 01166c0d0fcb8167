"""LSF's esub and epsub: a site's programs that check, change or report on each submission and each bmod.

The daemon decides which run, writes their input and applies their changes. The client runs them (`xce.client.esub`), so
they have the user's identity, host and environment, and a slow one delays only that user.
"""
