"""What the `flash_attn` package in drop-in/ shows. It lives here, so that it changes with the ops."""
