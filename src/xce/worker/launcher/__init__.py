"""The launcher: the process that outlives the daemon and gives each job to a shepherd."""


def main(home: str) -> None:
    """The entry point. Daemons of earlier releases import it from here too."""
    from xce.worker.launcher import server

    server.main(home)
