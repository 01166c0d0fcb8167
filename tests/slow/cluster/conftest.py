import os

import pytest


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """With XCE_TEST_CLUSTER=required, as in CI, a skipped cluster test is a failed one."""
    report = yield
    if report.skipped and not hasattr(report, "wasxfail") and os.environ.get("XCE_TEST_CLUSTER") == "required":
        report.outcome, report.longrepr = "failed", f"This test must run. {report.longrepr[2]}"
    return report
