"""The application layer: commands, HTTP transport, service logic, file formats and storage."""
