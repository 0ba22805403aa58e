"""How hipattn plugs into torch's tools and into other libraries."""
