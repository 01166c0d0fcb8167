"""`xce completion`."""

from typing import Literal

from xce.cli import make_app


def completion(shell: Literal["bash", "zsh", "fish"], /) -> None:
    """Print a script that completes xce's commands, options and values. Save it where your shell looks.

    Parameters
    ----------
    shell
        For bash: xce completion bash > ~/.local/share/bash-completion/completions/xce
    """
    print(make_app().generate_completion(shell=shell))
