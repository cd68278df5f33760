"""The TFLite file, as plain records."""
