"""Service logic, independent of the transport."""
