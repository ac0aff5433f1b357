"""Claiming an address, or saying in one line why that cannot be done."""

import os
from contextlib import ExitStack

from proxy.app.runtime import SetupError
from proxy.policy.settings import Address
from proxy.wire.net.listening import Listener


def claim(address: Address, means: str, undo: ExitStack) -> Listener:
    """`means` is the flag or key that sets the address. `undo` gives it up again."""
    try:
        listener = Listener(address)
    except OSError as error:
        known = error.errno is not None and error.errno > 0
        cause = os.strerror(error.errno or 0) if known else error.strerror or str(error)
        raise SetupError(
            f"cannot listen on {address}: {cause}; choose another address with {means}"
        ) from None
    undo.callback(listener.close)
    return listener
