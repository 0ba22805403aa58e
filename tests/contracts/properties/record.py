"""Plain data that prints as the shortest expression that makes it."""

from dataclasses import MISSING, fields


class Record:
    """A base for dataclasses with `repr=False`."""

    def __repr__(self):
        def is_default(field):
            default = field.default if field.default_factory is MISSING else field.default_factory()
            return getattr(self, field.name) == default

        given = (
            f"{field.name}={getattr(self, field.name)!r}" for field in fields(self) if not is_default(field)
        )
        return f"{type(self).__name__}({', '.join(given)})"

    def _repr_pretty_(self, printer, cycle):
        """For Hypothesis."""
        printer.text(repr(self))
