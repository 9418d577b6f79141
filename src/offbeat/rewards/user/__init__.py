"""Users' reward functions, in TRL's or verl's convention."""
