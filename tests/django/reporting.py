"""A Django test runner that writes each check's outcome to the file named by CHECKS_REPORT."""

import json
import os
from pathlib import Path

from django.test.runner import DiscoverRunner
from django.test.utils import iter_test_cases


class Runner(DiscoverRunner):
    """Of the checks that it finds, it runs those in CHECKS_WANTED."""

    def build_suite(self, *args, **kwargs):
        found = list(iter_test_cases(super().build_suite(*args, **kwargs)))
        self.found = [test.id() for test in found]
        wanted = os.environ["CHECKS_WANTED"].split()
        # What stands for a module that cannot be imported is run too, and fails with the reason.
        return self.test_suite(
            test for test in found if test.id() in wanted or test.id().startswith("unittest.")
        )

    def get_resultclass(self):
        class Result(self.test_runner.resultclass):
            def addSuccess(self, test):
                super().addSuccess(test)
                passed.append(test.id())

        passed = self.passed = []
        return Result

    def suite_result(self, suite, result, **kwargs):
        report = {
            "found": self.found,
            "passed": self.passed,
            "skipped": {test.id(): reason for test, reason in result.skipped},
            "failed": [(test.id(), text) for test, text in result.errors + result.failures],
        }
        Path(os.environ["CHECKS_REPORT"]).write_text(json.dumps(report))
        return 0
