"""A linear model of one text column, whose class scores are the inputs of a method."""
