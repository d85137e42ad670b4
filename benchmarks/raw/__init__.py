"""The benchmark of tables with text and dates."""
