from tests.cli.conftest import plain_output  # noqa: F401  Some of these run the commands too.
