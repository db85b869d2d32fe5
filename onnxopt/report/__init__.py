"""What the commands print.

Each command's module turns its result into a `Report` (blocks.py), once. terminal.py, markdown.py and html.py write any
report, and each makes the names in it harmless for its own format. json.py writes the result itself.
"""
