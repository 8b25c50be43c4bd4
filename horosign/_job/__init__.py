"""The job: starting and ending, its engine, settings, process sets, statistics and timeline."""
