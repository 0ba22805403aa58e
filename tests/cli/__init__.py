"""The commands of `python -m hipattn`, and the tuning file."""
