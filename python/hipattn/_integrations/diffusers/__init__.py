"""hipattn as an attention backend of diffusers."""
