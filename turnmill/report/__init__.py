"""`report.html`: one offline page about a dataset and its plan. The terminal shares some of its words."""
