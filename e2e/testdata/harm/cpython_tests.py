"""Runs parts of CPython's own test suite, and writes the outcome of each test as JSON into a file.

Under stepwatch the hook is as active as in a distributed rank: the process has made a step, and runs the thread that
answers stepwatch's questions.
"""

import json
import os
import sys
import unittest

if "STEPWATCH_SOCKET" in os.environ:
    import stepwatch

    stepwatch.beat()
    stepwatch._link.link.start_answering()


class Result(unittest.TestResult):
    def stopTest(self, test):
        super().stopTest(test)
        outcomes.setdefault(test.id(), "passed")

    def addSkip(self, test, reason):
        outcomes[test.id()] = "skipped"

    def addFailure(self, test, error):
        outcomes[test.id()] = "failed"

    addError = addFailure

    def addSubTest(self, test, subtest, error):
        if error is not None:
            outcomes[test.id()] = "failed"


def flatten(suite):
    for test in suite:
        yield from flatten(test) if isinstance(test, unittest.TestSuite) else [test]


if __name__ == "__main__":
    from test import support

    support.use_resources = []
    support.verbose = 0
    target, module, *wanted = sys.argv[1:]
    target = os.path.abspath(target)
    os.mkdir(target + ".work")
    os.chdir(target + ".work")
    outcomes = {}
    tests = flatten(unittest.defaultTestLoader.loadTestsFromName("test." + module))
    unittest.TestSuite(test for test in tests if not wanted or any(part in test.id() for part in wanted)).run(Result())
    with open(target, "w") as file:
        json.dump(outcomes, file)
