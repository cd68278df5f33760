"""Stand-alone scripts that need only numpy and their runtime, from Python 3.9 on."""
