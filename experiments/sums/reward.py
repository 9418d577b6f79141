def last_number(completions: list[str], answer: list[str], **columns: object) -> list[float]:
    return [float(text.split()[-1:] == [gold]) for text, gold in zip(completions, answer, strict=True)]
