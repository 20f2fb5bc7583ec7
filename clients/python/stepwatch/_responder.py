"""The thread that answers the supervisor's questions, in the few processes that have to be asked.

The C library starts the thread, because gevent and eventlet turn Python's own threads into greenlets, which share
the main thread's signal mask. The thread needs no descriptor, because it sleeps on a futex in the shared page.
"""

from __future__ import annotations

import ctypes
import os
import sys

from . import _answers, _hold, _page
from ._errors import ignore_errors
from ._returns import ReturnProbe

FUTEX_SYSCALL_NUMBERS = {"x86_64": 202, "aarch64": 98}
FUTEX_WAIT = 0
FUTEX_WAKE = 1
SIG_SETMASK = 2
SIGSET_SIZE = 128
# An exit waits this many seconds for an answer that is under way.
STOP_TIMEOUT = 5


class Responder:
    """Starts the answering thread when it is created."""

    def __init__(self, page: memoryview) -> None:
        self.page = page
        self.libc = ctypes.CDLL(None)
        self.futex_syscall_number = FUTEX_SYSCALL_NUMBERS[os.uname().machine]
        # The supervisor changes question_number for each question, and then wakes the futex at that address.
        self.question_number = ctypes.c_int32.from_buffer(page, _page.QUESTION_OFFSET)
        self.is_stopping = False
        self.return_probe: ReturnProbe | None = None
        with ignore_errors:
            self.return_probe = ReturnProbe(page)
        self.thread = ctypes.c_void_p()
        self.start_routine = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(self.run)
        self.start()

    def start(self) -> None:
        """Start the thread with all signals blocked, so that each signal still goes to a thread of the job."""
        every_signal = ctypes.create_string_buffer(SIGSET_SIZE)
        original_mask = ctypes.create_string_buffer(SIGSET_SIZE)
        self.libc.sigfillset(every_signal)
        self.libc.pthread_sigmask(SIG_SETMASK, None, original_mask)
        try:
            self.libc.pthread_sigmask(SIG_SETMASK, every_signal, None)
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))  # The thread's code must never be freed.
            error_number = self.libc.pthread_create(ctypes.byref(self.thread), None, self.start_routine, None)
        finally:
            self.libc.pthread_sigmask(SIG_SETMASK, original_mask, None)
        if error_number:
            raise OSError(error_number, "cannot start a thread")

    def futex(self, operation: int, value: int) -> None:
        """Wait on the futex, or wake it. The supervisor knows the names of this method and of this file."""
        address = ctypes.byref(self.question_number)
        self.libc.syscall(ctypes.c_long(self.futex_syscall_number), address, operation, value, None)

    def run(self, _argument: object) -> None:
        """Answer one question after another, until stop is called. This is the thread's main function."""
        last_answered = 0
        while not self.is_stopping:
            self.futex(FUTEX_WAIT, last_answered)
            # This comes first. If the probe is not armed after a wake-up, the supervisor infers that the GIL is held.
            if self.return_probe is not None:
                self.return_probe.arm()
            current = self.question_number.value
            if current != last_answered and not self.is_stopping:
                last_answered = current
                with ignore_errors:
                    self.answer(current)

    def answer(self, number: int) -> None:
        topic = bytes(self.page[_page.TOPIC_OFFSET : _page.PHASE_OFFSET]).rstrip(b"\0").decode()
        prefix = f"{number} "
        max_size = _page.RETURNS_OFFSET - _page.ANSWER_OFFSET - _page.TEXT_HEADER_SIZE - len(prefix)
        text = prefix + _answers.answer_json(topic, max_size)
        _page.write_text(self.page, _page.ANSWER_OFFSET, _page.RETURNS_OFFSET, text)
        # "release" and "rescue" are commands, which the answer above has only acknowledged.
        verb, *words = topic.split()
        rescue = sys.modules.get("stepwatch._rescue.rescuer")
        if verb == "release":
            _hold.release()
        if verb == "release" and rescue is not None:
            rescue.rescuer.resume_training()
        if verb == "rescue" and rescue is not None:
            rescue.rescuer.handle(words)

    def stop(self) -> None:
        """End the thread. A thread that is inside PyTorch can crash an interpreter that shuts down."""
        self.is_stopping = True
        self.question_number.value = -1  # A thread that is just about to wait on the futex then does not sleep.
        self.futex(FUTEX_WAKE, 1)
        self.libc.time.restype = ctypes.c_long
        deadline = (ctypes.c_long * 2)(self.libc.time(None) + STOP_TIMEOUT, 0)
        self.libc.pthread_timedjoin_np(self.thread, None, deadline)
