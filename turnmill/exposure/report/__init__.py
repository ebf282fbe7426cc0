"""`report.html`: one offline page about a dataset and its plan. The terminal shares parts of it."""
