"""A pytest plugin that prints each failure as it happens: a run that is killed has no last word."""

MARK = "failure: "


def pytest_runtest_logreport(report):
    if report.failed:
        crash = getattr(report.longrepr, "reprcrash", None)
        headline = (crash.message if crash else report.longreprtext).partition("\n")[0]
        print(f"\n{MARK}{report.nodeid}: {headline[:200]}\n{report.longreprtext}")
        for title, text in report.sections:
            print(f"--- {title}\n{text}")


def pytest_collectreport(report):
    pytest_runtest_logreport(report)
