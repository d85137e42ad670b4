"""The HTTP transport: connections, access control, routers and metrics."""
