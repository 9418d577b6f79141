def starts_low(completions, **columns):
    """Right about half the time on a random model, so that groups are mixed."""
    return [float(text[:1] < "h") for text in completions]
