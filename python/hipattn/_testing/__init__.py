"""What the tests and `python -m hipattn check` share."""
