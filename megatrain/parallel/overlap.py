"""Runs one micro-batch's forward and another's backward in turns: each computes while the other's tokens travel.

A pass keeps the turn until it has started an expert exchange and would have to wait for it. There the exchange calls
`give_way`, and the other pass goes on from where it stopped. For each MoE block, that gives:

    Turn       Computes     Then starts                 Meanwhile travel
    forward    attention    the tokens' dispatch        the gradients of the experts' outputs
    backward   experts      the tokens' gradients       the tokens
    forward    experts      the combine                 the tokens' gradients
    backward   attention    the outputs' gradients      the experts' outputs

So every transfer lies under one computation of the other pass. Each pass has a thread, but only to keep its place:
the two never run at once, and both queue their kernels on the same CUDA stream. The order of all kernels and
collectives is thus fixed, and the same on every rank. No sum changes its order, so the results are bit-equal to those
of one pass after the other.

The forward stays on the caller's thread. The backward runs on a second one, which is given what torch keeps for each
thread. Autograd's own thread for the device is not used: a pass that waited on it would hold up every other backward.
"""

import contextvars
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from queue import SimpleQueue
from typing import Literal

import torch

from megatrain.kernels.torch_private import dispatch_modes, under_dispatch_modes

SaveState = Callable[[], Callable[[], None]]
"""Saves some state of which each pass needs a copy of its own, and returns the function that puts it back."""

_Pass = Literal["forward", "backward"]
_this_thread = threading.local()
"""While a thread runs a pass of a pair, `turns` is the pair's `_Turns`."""


def give_way() -> None:
    """Lets the other pass of a pair, if there is one, run until it has to wait itself.

    An exchange calls this after it has started a transfer and before it waits for it, in forward and in backward.
    Every rank of the group must call it at the same places, whatever the data, as it sets the order of collectives.

    It is not for short waits, as for the row counts or the hop inside a node. A pass has two long computations in a
    block, one for each transfer of the other pass, and a turn for a short wait would use one of them up.
    """
    turns: _Turns | None = getattr(_this_thread, "turns", None)
    if turns is not None:
        turns.give_way()


def nothing_to_save() -> Callable[[], None]:
    """The `SaveState` of passes that can share all their state."""
    return lambda: None


def run_pair(
    forward: Callable[[], None],
    backward: Callable[[], None],
    device: torch.device,
    save_state: SaveState = nothing_to_save,
    before_backward_waits: Callable[[], None] = lambda: None,
) -> None:
    """Runs both passes to their ends, in turns. If one raises, the other is unwound, and the error is raised here.

    The backward has the first turn, as it starts a transfer almost at once, which the forward's attention then covers.
    `before_backward_waits` is called at the end of each of its turns but the last, for work that nothing waits for.
    """
    turns = _Turns(save_state, before_backward_waits)
    like_this_thread = _thread_settings(device)

    def run_backward() -> None:
        with like_this_thread(), torch.autograd.set_multithreading_enabled(False):
            backward()

    context = contextvars.copy_context()
    _BACKWARD_THREAD.submit(lambda: context.run(turns.run, "backward", run_backward))
    turns.run("forward", forward)
    turns.finish()


class _Abandoned(BaseException):
    """Unwinds a pass whose partner has failed."""


class _Turns:
    """Whose turn it is in one pair. Only the pass that has the turn runs."""

    def __init__(self, save_state: SaveState, before_backward_waits: Callable[[], None]) -> None:
        self._save_state = save_state
        self._before_backward_waits = before_backward_waits
        self._restore_first_state = save_state()
        self._changed = threading.Condition()
        self._unfinished: list[_Pass] = ["backward", "forward"]  # the first has the turn
        self._error: BaseException | None = None

    def run(self, name: _Pass, work: Callable[[], None]) -> None:
        """Runs a pass on this thread, from its first turn to its end."""
        try:
            _this_thread.turns = self
            self._wait_for_turn(name)
            self._restore_first_state()
            work()
        except BaseException as error:
            self._error = self._error or error
            if isinstance(error, KeyboardInterrupt | SystemExit) and name == "forward":
                raise  # a signal's handler must not wait for the backward, which may be stuck in a collective
        finally:
            _this_thread.turns = None
            with self._changed:
                self._unfinished.remove(name)
                self._changed.notify_all()

    def give_way(self) -> None:
        """Hands the turn to the other pass, unless that has ended, and returns when the turn comes back."""
        name = self._unfinished[0]
        if name == "backward":
            self._before_backward_waits()
        restore_state = self._save_state()
        with self._changed:
            self._unfinished.reverse()
            self._changed.notify_all()
        self._wait_for_turn(name)
        restore_state()

    def finish(self) -> None:
        """Waits until both passes have ended, and raises the first error."""
        with self._changed:
            self._changed.wait_for(lambda: not self._unfinished)
        if self._error:
            raise self._error

    def _wait_for_turn(self, name: _Pass) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._unfinished[0] == name)
        if self._error:
            raise _Abandoned


def _thread_settings(device: torch.device) -> Callable[[], AbstractContextManager[None]]:
    """Reads what torch keeps for this thread, and returns a context in which another thread has the same."""
    stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
    modes, cpu_threads = dispatch_modes(), torch.get_num_threads()

    @contextmanager
    def like_this_thread() -> Iterator[None]:
        if torch.get_num_threads() != cpu_threads:  # the rounding of a CPU's sums depends on it
            torch.set_num_threads(cpu_threads)
        with ExitStack() as settings:
            if stream is not None:
                torch.cuda.set_device(stream.device)  # a new thread starts on device 0
                settings.enter_context(torch.cuda.stream(stream))
            settings.enter_context(under_dispatch_modes(modes))
            yield

    return like_this_thread


class _LastingThread:
    """Runs functions in turn on one thread, which lasts as long as the process and does not keep it from ending.

    A new thread for each pair would lose what libraries keep for each thread, such as cuDNN's plans for attention.
    """

    def __init__(self) -> None:
        self._work: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._thread: threading.Thread | None = None

    def submit(self, function: Callable[[], None]) -> None:
        """Queues a function, which must not raise."""
        if self._thread is None or not self._thread.is_alive():  # no thread survives a fork
            self._thread = threading.Thread(target=self._serve, name="overlapped backward", daemon=True)
            self._thread.start()
        self._work.put(function)

    def _serve(self) -> None:
        while True:
            self._work.get()()


_BACKWARD_THREAD = _LastingThread()
