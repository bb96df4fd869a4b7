"""When Ctrl-C, SIGTERM and SIGHUP may stop the command line. The library leaves signals alone."""

import os
import signal

EXIT_CODE = 130

_STOPPING = ("SIGINT", "SIGTERM", "SIGHUP")


class _State:
    arrived = False
    is_allowed = False
    is_ours = False  # whether the handlers are installed
    exit_code: int | None = None  # known once the report is out


def take_over() -> None:
    """Install the handlers. Until `allow`, a signal is only remembered."""
    _State.is_ours = True
    for number in (getattr(signal, name) for name in _STOPPING if hasattr(signal, name)):
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, _handle)


def allow() -> None:
    """From now on a signal raises KeyboardInterrupt, as does one that has come already."""
    _State.is_allowed = True
    if _State.arrived:
        _handle()


def resume() -> None:
    """Undo `finish_regardless`, between two outputs."""
    if _State.is_ours:
        allow()


def finish_regardless() -> None:
    """Ignore signals from now on, since an output is about to take its place."""
    _State.is_allowed = False


def has_arrived() -> bool:
    """Whether a signal came. Code that it cut short, an import say, may raise something else."""
    return _State.arrived


def only_exit_is_left(code: int) -> None:
    """From now on a signal cuts the user's exit hooks short, and changes no exit code."""
    _State.exit_code = code


def _handle(*_: object) -> None:
    if _State.exit_code is not None:
        os._exit(_State.exit_code)
    _State.arrived = True
    if _State.is_allowed:
        _State.is_allowed = False  # a second signal must not cut short the first one's clean-up
        raise KeyboardInterrupt
