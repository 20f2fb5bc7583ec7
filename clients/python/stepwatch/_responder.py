"""The thread that answers the supervisor's questions, in the few processes that have to be asked.

The C library starts the thread, because gevent and eventlet turn Python's own threads into greenlets, which share
the main thread's signal mask. The thread has no descriptor: it sleeps on a futex in the shared page.
"""

from __future__ import annotations

import ctypes
import os

from . import _answers, _page
from ._errors import ignore_errors

SYS_FUTEX = {"x86_64": 202, "aarch64": 98}
FUTEX_WAIT = 0
FUTEX_WAKE = 1
SIG_SETMASK = 2
SIGSET_SIZE = 128
# An exit waits this many seconds for an answer that is under way.
STOP_PATIENCE = 5


class Responder:
    def __init__(self, page: memoryview) -> None:
        self.page = page
        self.libc = ctypes.CDLL(None)
        self.sys_futex = SYS_FUTEX[os.uname().machine]
        # The supervisor puts a new number here for each question.
        self.question = ctypes.c_int32.from_buffer(page, _page.QUESTION_AT)
        self.stopping = False
        self.thread = ctypes.c_void_p()
        self.entry = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(self.run)
        self.start()

    def start(self) -> None:
        """Start the thread with all signals blocked, so that each signal still goes to a thread of the job."""
        every_signal = ctypes.create_string_buffer(SIGSET_SIZE)
        own_mask = ctypes.create_string_buffer(SIGSET_SIZE)
        self.libc.sigfillset(every_signal)
        self.libc.pthread_sigmask(SIG_SETMASK, None, own_mask)
        try:
            self.libc.pthread_sigmask(SIG_SETMASK, every_signal, None)
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))  # The thread's code must never be freed.
            failure = self.libc.pthread_create(ctypes.byref(self.thread), None, self.entry, None)
        finally:
            self.libc.pthread_sigmask(SIG_SETMASK, own_mask, None)
        if failure:
            raise OSError(failure, "cannot start a thread")

    def futex(self, operation: int, value: int) -> None:
        self.libc.syscall(ctypes.c_long(self.sys_futex), ctypes.byref(self.question), operation, value, None)

    def run(self, _argument: object) -> None:
        answered = 0
        while not self.stopping:
            self.futex(FUTEX_WAIT, answered)
            asked = self.question.value
            if asked != answered and not self.stopping:
                answered = asked
                with ignore_errors:
                    self.answer(asked)

    def answer(self, number: int) -> None:
        topic = bytes(self.page[_page.TOPIC_AT : _page.PHASE_AT]).rstrip(b"\0").decode()
        prefix = f"{number} "
        max_size = _page.SIZE - _page.ANSWER_AT - _page.TEXT_HEADER_SIZE - len(prefix)
        _page.write_text(self.page, _page.ANSWER_AT, _page.SIZE, prefix + _answers.answer_json(topic, max_size))

    def stop(self) -> None:
        """End the thread. A thread that is inside PyTorch can crash an interpreter that shuts down."""
        self.stopping = True
        self.question.value = -1
        self.futex(FUTEX_WAKE, 1)
        self.libc.time.restype = ctypes.c_long
        deadline = (ctypes.c_long * 2)(self.libc.time(None) + STOP_PATIENCE, 0)
        self.libc.pthread_timedjoin_np(self.thread, None, deadline)
