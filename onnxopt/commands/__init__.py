"""What the commands do. Each workflow returns a plain result object and prints nothing."""
