"""`python -m turnmill`."""

from turnmill.pipelines.cli import main

main()
