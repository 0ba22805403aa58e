"""What setup.py and pip need to build hipattn. It is not installed."""

from setuptools.errors import SetupError


class BuildError(SetupError):
    """The user has to change something. setuptools prints the message without a traceback."""
