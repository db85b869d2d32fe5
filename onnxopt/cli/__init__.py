"""The command line. A command parses, calls a workflow and renders; it imports the last two only when it runs."""

try:
    from onnxopt.cli.group import main
except KeyboardInterrupt:  # these imports are most of the start-up, and no command is there yet to report it
    import sys

    print("Error: Interrupted.", file=sys.stderr)
    sys.exit(130)

__all__ = ["main"]
