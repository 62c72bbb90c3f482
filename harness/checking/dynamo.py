"""Keeping a `torch.compile`d kernel compiled, on any place. PyTorch is never imported here."""

import sys
from contextlib import ExitStack


class RecompileLimit(ExitStack):
    """Past its limit of recompilations, Dynamo runs a function eagerly, with only a log message."""

    is_lifted = False

    def lift(self, *, reset: bool) -> None:
        """Call it before each case: a kernel may import Dynamo on its first call.

        `reset` forgets the functions that are past the limit already.
        """
        if self.is_lifted or (dynamo := sys.modules.get("torch._dynamo")) is None:
            return
        self.is_lifted = True
        if reset:
            dynamo.reset()
        self.enter_context(
            dynamo.config.patch(
                recompile_limit=10**6,
                accumulated_recompile_limit=10**6,
                fail_on_recompile_limit_hit=True,
                suppress_errors=False,
            )
        )
