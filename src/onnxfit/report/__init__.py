"""The result of a job, and its terminal, JSON and HTML forms."""
