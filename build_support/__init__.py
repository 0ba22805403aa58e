"""What pip and CMake need to build hipattn. It is not installed."""


class BuildError(Exception):
    """The user has to change something. The message is shown without a traceback."""
