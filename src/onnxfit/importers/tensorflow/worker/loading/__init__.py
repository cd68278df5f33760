"""Every kind of source, as one ``Program``."""
