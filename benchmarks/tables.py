"""Prints Markdown tables one row at a time, so that results appear as they are measured."""


def print_row(*cells):
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def print_header(*titles):
    print_row(*titles)
    print_row(*["---"] * len(titles))
