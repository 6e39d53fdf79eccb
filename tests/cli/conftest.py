import pytest

from refgraft.cli import main


@pytest.fixture
def run(capsys):
    """Run the command, and return its exit status, stdout and stderr."""

    def run(*arguments):
        capsys.readouterr()
        return (main([str(argument) for argument in arguments]), *capsys.readouterr())

    return run
