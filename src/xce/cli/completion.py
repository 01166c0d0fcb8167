"""`xce completion`: generates a tab completion script."""

from importlib import import_module
from typing import Literal

from xce.cli import COMMANDS, make_app
from xce.model.errors import XceError


def completion(shell: Literal["bash", "zsh", "fish"], /) -> None:
    """Print a script that completes xce's commands, options and values. Save it where your shell looks.

    Parameters
    ----------
    shell
        For bash: xce completion bash > ~/.local/share/bash-completion/completions/xce
    """
    app = make_app()
    for name, (target, summary) in COMMANDS.items():
        try:
            import_module(target.partition(":")[0])
        except XceError:  # its extra is not installed, so only its name is known
            del app[name]
            app.command(lambda: None, name=name, help=summary)
    print(app.generate_completion(shell=shell))
