"""The assembled pipelines, the choice of runner, and the command line."""
