"""This package runs users' reward functions, which follow TRL's or verl's convention."""
