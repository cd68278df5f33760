"""One module for each verb. Each reads as its list of steps."""
