import pytest

from tests.conftest import pytest_runtest_setup  # noqa: F401  (skips GPU benchmarks without one)


@pytest.fixture
def report(record_property):
    """Add a line to the figures that are printed at the end."""
    return lambda line: record_property("figure", line)


def pytest_terminal_summary(terminalreporter):
    terminalreporter.section("figures")
    for outcome in ("passed", "xfailed", "failed"):
        for result in terminalreporter.getreports(outcome):
            for _, line in result.user_properties:
                terminalreporter.line(f"{result.head_line}: {line}")
