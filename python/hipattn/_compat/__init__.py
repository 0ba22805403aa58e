"""Every use of torch's private APIs, each with its reason."""
