"""The inputs that a method gets for the features that are not plain numbers or categories."""
