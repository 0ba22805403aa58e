"""The build, and the tools that check machine code."""
