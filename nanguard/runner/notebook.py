"""`%load_ext nanguard`, for IPython and Jupyter."""

from __future__ import annotations

from typing import Any

from nanguard.runner import ending
from nanguard.runner.install import install, uninstall


def load_ipython_extension(shell: Any) -> None:
    install()
    shell.events.register("post_run_cell", _after_cell)


def unload_ipython_extension(shell: Any) -> None:
    shell.events.unregister("post_run_cell", _after_cell)
    uninstall()


def _after_cell(result: Any) -> None:
    ending.on_uncaught(getattr(result, "error_in_exec", None))
    ending.report_waiting()
