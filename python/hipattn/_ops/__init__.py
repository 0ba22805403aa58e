"""A folder for each op: its public functions, its registration and its PyTorch reference."""
