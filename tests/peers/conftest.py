"""Prints the largest error that each comparison found."""


def pytest_terminal_summary(terminalreporter):
    for report in terminalreporter.getreports("passed"):
        for _, error in report.user_properties:
            terminalreporter.write_line(f"{error:8.1e}  {report.head_line}")
