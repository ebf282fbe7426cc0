"""`python -m turnmill`."""

from turnmill.pipelines.process import main

main()
