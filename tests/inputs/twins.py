"""Slow, plain versions of what the kernels do."""


def documents(content, document):
    """(line, text) for each record of a plain text file."""
    if "\n" not in content:
        content = content.replace("\r", "\n")
    lines = [line.removesuffix("\r") for line in content.split("\n")]
    runs = []
    for i, line in enumerate(lines):
        if not line.strip():
            continue
        if runs and (document == "file" or (document == "paragraph" and runs[-1][1] == i)):
            runs[-1][1] = i + 1
        else:
            runs.append([i, i + 1])
    return [(start + 1, "\n".join(lines[start:stop])) for start, stop in runs]


def is_utf8(content):
    try:
        content.decode()
    except UnicodeDecodeError:
        return False
    return True


def depth(value):
    if isinstance(value, dict):
        value = list(value.values())
    return 1 + max(map(depth, value), default=0) if isinstance(value, list) else 0
