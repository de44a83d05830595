"""The accuracy study: `python -m jaxgpu accuracy`."""
