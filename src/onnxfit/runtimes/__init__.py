"""Foreign runtimes, each in a child process with limits."""
