"""Results as terminal text, JSON, Markdown, JUnit and HTML."""
