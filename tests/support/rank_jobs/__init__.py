"""Makes each test that is marked `ranks` an item of a plain `pytest`, once for each kind of job.

`outside` is the plugin of that pytest. It starts a `job` of one of the `kinds` under horosignrun,
whose ranks are pytests with the plugin `inside`, and has them run one test at a time.
"""
